"""Translates between one revision's messages and the superset's, which the handlers speak."""

import importlib
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....front_end.ignored import IgnoredFields
from ....worker.errors import invalid
from .dialects import Dialect

M = TypeVar("M", bound=Message)

_PARAMS = "sampling_params"
_SIGNED_IN_OLD_SCHEMAS = ("max_new_tokens", "min_new_tokens", "n", "stop_token_ids")
_NO_EFFECT = {"repetition_penalty": 1.0, "data_parallel_rank": 0, "n": 1}


class Translator:
    """Widens a revision's requests to the superset, and narrows replies to the revision.

    It belongs to the event loop, and warns once of each field that the revision's engine ignores.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self.stubs = importlib.import_module(f"sglang_scheduler.proto.{dialect.stubs}")
        schema = importlib.import_module(f"{self.stubs.__name__}.sglang_scheduler_pb2")
        self._is_superset = schema is pb
        # Each RPC has the class of its request and that of its reply.
        self.rpcs: dict[str, tuple[Any, Any]] = {
            method.name: (GetMessageClass(method.input_type), GetMessageClass(method.output_type))
            for method in schema.DESCRIPTOR.services_by_name["SglangScheduler"].methods
        }
        self._ignored = IgnoredFields()

    def widen(self, message: Any, kind: type[M]) -> M:
        if not self._is_superset:
            message.DiscardUnknownFields()  # The superset would read what this revision cannot.
            self._drop_unserved(message)
            params = self._take_params(message) if hasattr(message, _PARAMS) else {}
            message = kind.FromString(message.SerializeToString())
            if params:
                message.sampling_params.CopyFrom(pb.SamplingParams(**params))
        assert isinstance(message, kind)
        return message

    def narrow(self, reply: Message, kind: type[Message]) -> Message:
        if not self._is_superset:
            reply = kind.FromString(reply.SerializeToString())
            reply.DiscardUnknownFields()
        return reply

    def _drop_unserved(self, message: Message) -> None:
        for path in (*self._dialect.refused, *self._dialect.ignored):
            parent, _, name = path.rpartition(".")
            owner: Any = getattr(message, parent, None) if parent else message
            values = {field.name: value for field, value in owner.ListFields()} if owner else {}
            if name not in values or values[name] == _NO_EFFECT.get(name):
                continue
            if path in self._dialect.refused:
                raise invalid(path, "is not supported under this --protocol")
            owner.ClearField(name)
            self._ignored.note(path)

    def _take_params(self, message: Any) -> dict[str, Any]:
        """Take the sampling parameters by name, since one revision numbers them differently."""
        given = {field.name: value for field, value in message.sampling_params.ListFields()}
        message.ClearField(_PARAMS)
        for name in _SIGNED_IN_OLD_SCHEMAS:
            value = given.get(name, 0)
            if (least := value if isinstance(value, int) else min(value)) < 0:
                raise invalid(f"{_PARAMS}.{name}", f"must not be negative, got {least}")
        zeros = {name: v for name, v in self._dialect.zero_means.items() if not given.get(name)}
        return given | zeros
