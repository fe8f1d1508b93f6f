"""The engines that have a recording, and the cases that each recording holds."""

import functools
import importlib
import json
from dataclasses import dataclass

from google.protobuf.message_factory import GetMessageClass

from tests.support import recording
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
        return recording.read(self.path)

    def pick(self, by_engine):
        """Returns the entry whose key names this engine, or else the one under `*`."""
        named = (entry for names, entry in by_engine.items() if self.name in names.split())
        return next(named, by_engine.get("*"))

    def cases(self):
        """Returns the clients' cases, each with this engine's `outcome`."""
        cases = table("cases")["cases"]
        return [{**each, "outcome": o} for each in cases if (o := self.pick(each["outcomes"]))]

    def service(self):
        stubs = importlib.import_module(f"sglang_scheduler.proto.{self.stubs}")
        (service,) = stubs.DESCRIPTOR.services_by_name.values()
        return service

    def message_types(self, method):
        """Returns the classes of a method's request and reply, or None if no stub knows it."""
        service, name = method.strip("/").split("/")
        known = self.service()
        if not known.full_name.endswith(f".{service}") or name not in known.methods_by_name:
            return None
        found = known.methods_by_name[name]
        return GetMessageClass(found.input_type), GetMessageClass(found.output_type)


_SIZES = ("context_length", "max_total_tokens", "max_running_requests", "page_size")
_SGLANG = dict(zip(_SIZES, (2048, 16384, 4096, 1), strict=True))
_VLLM = dict(zip(_SIZES, (1024, 23296, 32, 32), strict=True))
ENGINES = {
    each.name: each
    for each in (
        Engine("sglang-0.5.9", "sglang-0.5.6", "sglang.sglang_scheduler_pb2", _SGLANG),
        Engine("sglang-0.5.23", "sglang-smg", "sglang.sglang_scheduler_pb2", _SGLANG),
        Engine("vllm-0.35.0", "vllm", "vllm.vllm_engine_pb2", _VLLM, draws_to_score=True),
    )
}
