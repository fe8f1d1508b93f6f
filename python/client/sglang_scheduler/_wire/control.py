"""The interface of the calls with which a trainer steers a server, whatever its protocol."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from sglang_scheduler._input.tensors import Named
from sglang_scheduler._input.training import Group
from sglang_scheduler._wire import status
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import ServerError, UnsupportedError
from sglang_scheduler.training import PauseMode

_T = TypeVar("_T")


class Control(abc.ABC):
    """Describes calls whose arguments have been checked. One that is not defined is refused."""

    protocol: str
    counts_versions = False
    """Whether an update that names no version gets a new one. Otherwise the old one stays."""

    @abc.abstractmethod
    def pause(self, mode: PauseMode) -> Rpc[None]: ...

    @abc.abstractmethod
    def resume(self) -> Rpc[None]: ...

    @abc.abstractmethod
    def set_version(self, version: str) -> Rpc[str]: ...

    @abc.abstractmethod
    def release_memory(self, weights: bool, kv_cache: bool) -> Rpc[None]: ...

    @abc.abstractmethod
    def resume_memory(self, weights: bool, kv_cache: bool) -> Rpc[None]: ...

    def abort_all(self) -> Rpc[None]:
        raise self.lacks("abort_all")

    def update_from_folder(self, path: str, version: str) -> Rpc[str]:
        raise self.lacks("update_weights_from_folder")

    def init_group(self, group: Group) -> Rpc[None]:
        raise self.lacks("init_weights_group")

    def probe(self) -> Rpc[Any]:
        """Describe a call that changes nothing, and fails if `init_group` would not be heard."""
        raise self.lacks("init_weights_group")

    def update_from_group(
        self, tensors: Sequence[Named], group_name: str, version: str
    ) -> Rpc[str]:
        raise self.lacks("update_weights_from_group")

    def brackets(self) -> tuple[Rpc[None], Rpc[None]] | None:
        """Describe the calls that go before and after `update_from_group`, if there are any."""
        return None

    def destroy_group(self, group_name: str) -> Rpc[None]:
        raise self.lacks("destroy_weights_group")

    def start_expert_record(self) -> Rpc[None]:
        raise self.lacks("start_expert_record")

    def stop_expert_record(self) -> Rpc[None]:
        raise self.lacks("stop_expert_record")

    def dump_expert_record(self) -> Rpc[str | None]:
        raise self.lacks("dump_expert_record")

    def lacks(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"this server (protocol {self.protocol}) cannot take {what}")


def naming_absence(rpc: Rpc[_T], protocol: str) -> Rpc[_T]:
    def on_error(error: ServerError) -> NoReturn:
        # Our server refuses with the status that each protocol has for it, and names the flag.
        if not (status.means_no_such_rpc(error) or error.message.endswith("--enable-admin")):
            raise error
        raise UnsupportedError(
            f"this server (protocol {protocol}) lacks {rpc.path.rpartition('/')[2]}. "
            "sglang-ref-server has it only with --enable-admin"
        )

    return dataclasses.replace(rpc, on_error=on_error)
