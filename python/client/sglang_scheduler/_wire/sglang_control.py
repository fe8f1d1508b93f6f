"""SGLang's calls for trainers, which have the same fields over HTTP and in its own service."""

import abc
import dataclasses
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from grpc import StatusCode

from sglang_scheduler._input.tensors import Named
from sglang_scheduler._input.training import GROUP_TIMEOUT_S, Group
from sglang_scheduler._wire import status
from sglang_scheduler._wire.control import Control
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import ServerError
from sglang_scheduler.training import PauseMode

_T = TypeVar("_T")
_NOT_HEARD = (
    *status.NOT_REACHED,
    StatusCode.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED,
    StatusCode.UNIMPLEMENTED,
)


class SglangControl(Control):
    """A subclass has the transport, and names the calls as the HTTP routes are named."""

    @abc.abstractmethod
    def _call(self, route: str, fields: dict[str, Any], answer: _T) -> Rpc[_T]:
        """Describe a call that gives `answer`, or raises if the reply reports a failure."""

    def pause(self, mode: PauseMode) -> Rpc[None]:
        return self._call("pause_generation", {"mode": mode}, None)

    def resume(self) -> Rpc[None]:
        return self._call("continue_generation", {}, None)

    def abort_all(self) -> Rpc[None]:
        return self._call("abort_request", {"abort_all": True}, None)

    def set_version(self, version: str) -> Rpc[str]:
        fields = {"new_version": version, "abort_all_requests": False}
        return self._call("update_weight_version", fields, version)

    def release_memory(self, weights: bool, kv_cache: bool) -> Rpc[None]:
        return self._call("release_memory_occupation", _tags(weights, kv_cache), None)

    def resume_memory(self, weights: bool, kv_cache: bool) -> Rpc[None]:
        return self._call("resume_memory_occupation", _tags(weights, kv_cache), None)

    def update_from_folder(self, path: str, version: str) -> Rpc[str]:
        fields = {"model_path": path, "weight_version": version or None}
        return self._call("update_weights_from_disk", fields, version)

    def init_group(self, group: Group) -> Rpc[None]:
        if group.timeout_s != GROUP_TIMEOUT_S:
            raise self.lacks("group_timeout_s")
        fields = {
            "master_address": group.master_address,
            "master_port": group.master_port,
            "rank_offset": group.rank,
            "world_size": group.world_size,
            **self._named(group.name),
            **({"backend": group.backend} if group.backend else {}),
        }
        return self._call("init_weights_update_group", fields, None)

    def probe(self) -> Rpc[Any]:
        """No call that only reads needs the admin key, so this leaves a group that nobody has."""
        rpc = self.destroy_group(uuid.uuid4().hex)
        return _forgiving(rpc, lambda error: error.code not in _NOT_HEARD)

    def update_from_group(
        self, tensors: Sequence[Named], group_name: str, version: str
    ) -> Rpc[str]:
        fields = {
            "names": [each.name for each in tensors],
            "dtypes": [each.dtype for each in tensors],
            "shapes": [list(each.shape) for each in tensors],
            "weight_version": version or None,
            **self._named(group_name),
        }
        return self._call("update_weights_from_distributed", fields, version)

    def brackets(self) -> tuple[Rpc[None], Rpc[None]]:
        """SGLang 0.5.9 has neither call. An update that was interrupted may have left one open."""
        begin, end = (self._call(f"{each}_weight_update", {}, None) for each in ("begin", "end"))
        return (
            _forgiving(begin, lambda error: status.means_no_such_rpc(error) or _is_open(error)),
            _forgiving(end, status.means_no_such_rpc),
        )

    def destroy_group(self, group_name: str) -> Rpc[None]:
        return self._call("destroy_weights_update_group", self._named(group_name), None)

    def _named(self, group_name: str) -> dict[str, str]:
        if not group_name:
            raise self.lacks("an empty group_name: SGLang joins only a group that has a name")
        return {"group_name": group_name}


def _tags(weights: bool, kv_cache: bool) -> dict[str, Any]:
    """The graphs go with the KV cache, so that resuming one part after the other resumes all."""
    return {"tags": ["weights"] * weights + ["kv_cache", "cuda_graph"] * kv_cache}


def _is_open(error: ServerError) -> bool:
    return any(words in error.message for words in ("is already open", "an update is open"))


def _forgiving(rpc: Rpc[None], is_harmless: Callable[[ServerError], bool]) -> Rpc[Any]:
    """A refusal may come as a status, or inside a reply."""

    def on_error(error: ServerError) -> None:
        if not is_harmless(error):
            rpc.on_error(error)

    def decode(replies: list[bytes]) -> None:
        try:
            rpc.decode(replies)
        except ServerError as error:
            on_error(error)

    return dataclasses.replace(rpc, decode=decode, on_error=on_error)
