"""The engines that have a recording, and the cases that each recording holds."""

import functools
import importlib
import json
from dataclasses import dataclass

from google.protobuf.message_factory import GetMessageClass

from sglang_scheduler._recording import file
from tests.support.paths import ROOT

FOLDER = ROOT / "tests" / "recordings"


@functools.cache
def table(name):
    content = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
    assert content["version"] == 1
    return content


@dataclass(frozen=True)
class Engine:
    name: str
    protocol: str
    stubs: str  # The module below sglang_scheduler.proto that reads its messages.
    settings: dict  # These fields of ServerConfig size a stand-in as the engine was sized.
    draws_to_score: bool = False  # It cannot only read a prompt, so it adds a random token.

    @property
    def path(self):
        return FOLDER / f"{self.name}.jsonl"

    def recorded(self):
        return file.read(self.path)

    def pick(self, by_engine):
        """Returns the entry whose key names this engine, or else the one under `*`."""
        named = (entry for names, entry in by_engine.items() if self.name in names.split())
        return next(named, by_engine.get("*"))

    def cases(self):
        """Returns the clients' cases, each with this engine's `outcome`."""
        cases = table("cases")["cases"]
        return [{**each, "outcome": o} for each in cases if (o := self.pick(each["outcomes"]))]

    @functools.cached_property
    def methods(self):
        """Each RPC's description, by its path."""
        stubs = importlib.import_module(f"sglang_scheduler.proto.{self.stubs}")
        # Our stubs put a package of their own in front of the service's name.
        return {
            f"/{service.full_name.split('.', 2)[2]}/{method.name}": method
            for service in stubs.DESCRIPTOR.services_by_name.values()
            for method in service.methods
        }

    def message_types(self, method):
        """Returns the classes of a method's request and reply, or None if no stub knows it."""
        if found := self.methods.get(method):
            return GetMessageClass(found.input_type), GetMessageClass(found.output_type)
        return None


def id_field(request):
    """Returns the message and the name of the field with a request's id, or None if it has none."""
    if hasattr(getattr(request, "rid", None), "one"):
        return request.rid, "one"
    return (request, "request_id") if hasattr(request, "request_id") else None


_SIZES = ("context_length", "max_total_tokens", "max_running_requests", "page_size")
_SGLANG = dict(zip(_SIZES, (2048, 16384, 4096, 1), strict=True))
_VLLM = dict(zip(_SIZES, (1024, 23296, 32, 32), strict=True))
_VLLM_NATIVE = {**_VLLM, "chunked_prefill_size": 2048}
ENGINES = {
    each.name: each
    for each in (
        Engine("sglang-0.5.9", "sglang-0.5.6", "sglang.sglang_scheduler_pb2", _SGLANG),
        Engine("sglang-0.5.23", "sglang-smg", "sglang.sglang_scheduler_pb2", _SGLANG),
        Engine("vllm-0.35.0", "vllm", "vllm.vllm_engine_pb2", _VLLM, draws_to_score=True),
        Engine("sglang-1.0.1", "sglang-api-v1", "sglang_api_v1.sglang_api_v1_pb2", _SGLANG),
        Engine(
            "vllm-0.35.0-native",
            "vllm-native",
            "vllm_native.vllm_native_pb2",
            _VLLM_NATIVE,
            draws_to_score=True,
        ),
    )
}
