"""The admin calls that real engines have too, and the choice of the service that takes them."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sglang_scheduler._calls.server_profile import ServerProfile
from sglang_scheduler._calls.steps import Routine
from sglang_scheduler._checks import check_text
from sglang_scheduler._input import training as checks
from sglang_scheduler._input.tensors import Named, named
from sglang_scheduler._input.training import Group
from sglang_scheduler._wire import training
from sglang_scheduler._wire.control import Control
from sglang_scheduler._wire.registry import CONTROLS
from sglang_scheduler._wire.rpc import Exchange, Rpc
from sglang_scheduler.errors import SchedulerError, UnsupportedError
from sglang_scheduler.training import PauseMode, Tensors

_T = TypeVar("_T")
_OWN = training.OwnControl()


class Controller:
    """Uses our own admin service if the server has it, and otherwise the engine's calls.

    Each routine checks its arguments before it sends anything. All the threads or tasks of a client
    share it: those that come first each ask the server, and get the same answer.
    """

    def __init__(self, profile: ServerProfile) -> None:
        self._profile = profile
        self._found: Control | None = None

    def pause(self, mode: PauseMode) -> Routine[None]:
        checks.check_mode(mode)
        yield from self._call(lambda control: control.pause(mode))

    def resume(self) -> Routine[None]:
        yield from self._call(lambda control: control.resume())

    def abort_all(self) -> Routine[None]:
        yield from self._call(lambda control: control.abort_all())

    def start_expert_record(self) -> Routine[None]:
        yield from self._call(lambda control: control.start_expert_record())

    def stop_expert_record(self) -> Routine[None]:
        yield from self._call(lambda control: control.stop_expert_record())

    def dump_expert_record(self) -> Routine[str | None]:
        return (yield from self._call(lambda control: control.dump_expert_record()))

    def set_version(self, version: str) -> Routine[str]:
        version = check_text("version", version)
        return (yield from self._call(lambda control: control.set_version(version)))

    def release_memory(self, weights: bool, kv_cache: bool) -> Routine[None]:
        checks.check_parts(weights, kv_cache)
        yield from self._call(lambda control: control.release_memory(weights, kv_cache))

    def resume_memory(self, weights: bool, kv_cache: bool) -> Routine[None]:
        checks.check_parts(weights, kv_cache)
        yield from self._call(lambda control: control.resume_memory(weights, kv_cache))

    def update_from_folder(self, path: str | os.PathLike[str], given: str | None) -> Routine[str]:
        folder, version = checks.folder(path), checks.version(given)

        def update(control: Control) -> Routine[str]:
            name = version or (yield from self._default_version(control))
            served: str = yield control.update_from_folder(folder, name)
            return served

        return (yield from self._steer(update))

    def init_group(self, given: Group, join: Callable[[], object] | None) -> Routine[None]:
        group = checks.group(given)

        def init(control: Control) -> Routine[None]:
            rpc = control.init_group(group)
            if join is not None:
                # Nothing can interrupt `join`, so first see that there is a server to meet.
                yield control.probe()
            yield Exchange(rpc, meanwhile=[] if join is None else [join])

        yield from self._steer(init)

    def update_from_group(
        self,
        tensors: Tensors,
        broadcast: Callable[[Any], object] | None,
        group_name: str,
        given: str | None,
    ) -> Routine[str]:
        listed: list[Named] = yield partial(list, named(tensors))
        group_name, version = checks.group_name(group_name), checks.version(given)
        checks.check_broadcast(listed)
        jobs = [] if broadcast is None else [partial(_send, broadcast, each) for each in listed]

        def update(control: Control) -> Routine[str]:
            name = version or (yield from self._default_version(control))
            rpc = control.update_from_group(listed, group_name, name)
            return (yield from _bracketed(control, Exchange(rpc, meanwhile=jobs)))

        if jobs:  # A broadcast would begin before a refusal came, and cannot be taken back.
            return (yield from update(self._found or (yield from self._find())))
        return (yield from self._steer(update))

    def destroy_group(self, group_name: str) -> Routine[None]:
        group_name = checks.group_name(group_name)
        yield from self._call(lambda control: control.destroy_group(group_name))

    def _default_version(self, control: Control) -> Routine[str]:
        """An engine's reply does not name the version that it kept, so ask for that first."""
        if control.counts_versions:
            return ""
        return (yield from self._profile.ask(lambda codec: codec.model_info())).weight_version

    def _call(self, describe: Callable[[Control], Rpc[_T]]) -> Routine[_T]:
        def call(control: Control) -> Routine[_T]:
            answer: _T = yield describe(control)
            return answer

        return self._steer(call)

    def _steer(self, act: Callable[[Control], Routine[_T]]) -> Routine[_T]:
        """Look for another service only once ours has refused, since a probe may have to wait."""
        if self._found is not None:
            return (yield from act(self._found))
        try:
            answer = yield from act(_OWN)
        except UnsupportedError:  # For an HTTP target, nothing was even sent.
            if (control := (yield from self._find())) is _OWN:
                raise
        else:
            self._found = _OWN
            return answer
        return (yield from act(control))

    def _find(self) -> Routine[Control]:
        try:
            yield _OWN.probe()
            self._found = _OWN
        except UnsupportedError:
            if (make := CONTROLS.get((yield from self._profile.protocol()))) is None:
                return _OWN  # Its refusal names the call.
            self._found = make()
        return self._found


def _bracketed(control: Control, update: Exchange[str]) -> Routine[str]:
    brackets = control.brackets()
    if brackets:
        yield brackets[0]
    try:
        served: str = yield update
    except SchedulerError:
        if brackets:
            with contextlib.suppress(SchedulerError):  # The update's own error says more.
                yield brackets[1]
        raise
    if brackets:
        yield brackets[1]
    return served


def _send(broadcast: Callable[[Any], object], tensor: Named) -> None:
    broadcast(tensor.dense())  # A collective sends memory as it lies, whatever the strides.
