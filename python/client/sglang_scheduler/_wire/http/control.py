"""A trainer's calls to SGLang's HTTP API."""

from typing import Any, TypeVar

from sglang_scheduler._wire import dialects
from sglang_scheduler._wire.control import naming_absence
from sglang_scheduler._wire.http import calls
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler._wire.sglang_control import SglangControl

_T = TypeVar("_T")


class HttpControl(SglangControl):
    protocol = dialects.SGLANG_HTTP.name

    def start_expert_record(self) -> Rpc[None]:
        return self._call("start_expert_distribution_record", {}, None)

    def stop_expert_record(self) -> Rpc[None]:
        return self._call("stop_expert_distribution_record", {}, None)

    def dump_expert_record(self) -> Rpc[str | None]:
        return self._call("dump_expert_distribution_record", {}, None)

    def _call(self, route: str, fields: dict[str, Any], answer: _T) -> Rpc[_T]:
        """Every failure has a status of its own, so the reply's body says nothing more."""
        rpc = calls.plain("POST", f"/{route}", calls.encode(fields), lambda _: answer)
        return naming_absence(rpc, self.protocol)
