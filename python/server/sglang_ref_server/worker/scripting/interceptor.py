"""Shows every Generate and Embed call to the script and the journal."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial

from sglang_scheduler.script import Rule

from ...cancellation import stop_if_cancelled
from .. import executors
from ..calls import OpenCall, OpenCalls
from ..context import CallContext, CallInfo
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import backend_errors, invalid
from .call import Cut, ScriptedCall
from .interception import Interception, JournaledCall
from .journal import Entry, Journal
from .patterns import Searcher
from .rules import ActiveRule, Script

HealthWatcher = Callable[[bool], Awaitable[None]]


class Interceptor:
    """Owns the script in force and the journal. It belongs to the event loop.

    Without `--script` or `--enable-admin` it lets calls pass untouched, at no cost for a token.
    """

    def __init__(
        self,
        deployment: Deployment,
        calls: OpenCalls,
        engine: EngineClient,
        has_in_band_errors: bool,
    ) -> None:
        self._deployment, self._calls, self._engine = deployment, calls, engine
        self._searcher = Searcher(deployment.executors.patterns)
        self._has_in_band_errors = has_in_band_errors
        self.script, self._journal = self._empty_script(), Journal()
        self._is_active = deployment.config.enable_admin or bool(deployment.config.script)
        self._health_watchers: list[HealthWatcher] = []
        self._announced_unhealthy = False

    async def rule_for(self, context: CallContext, info: CallInfo) -> ActiveRule | None:
        """Find the rule that takes a call. It waits only if patterns take long to search for."""
        try:
            while True:
                script = self.script
                winner = await script.rule_for(info, self._searcher)
                if script is self.script:
                    return winner
        except BaseException:
            with self.intercept(context, info, None):
                raise

    @contextlib.contextmanager
    def intercept(
        self, context: CallContext, info: CallInfo, active: ActiveRule | None
    ) -> Iterator[Interception]:
        """Journal the call, have it follow its rule, and record how the block ends."""
        if not self._is_active:
            yield Interception()
            return
        call = JournaledCall(self._journal, context, info, active, self._engine)
        try:
            yield call
        except Cut:
            call.record_cut()
        except BaseException as error:
            call.record_failure(error)
            raise

    async def set_rules(self, rules: Iterable[Rule]) -> None:
        """Replace the script, unless a rule is refused. Iterating may raise ValueError too."""
        with backend_errors("rules"):
            pool = self._deployment.executors.scripts
            self.script = await executors.run(pool, partial(self._script_of, rules))
        await self.announce_health()

    async def clear(self) -> None:
        """Forget the script and the journal. Calls under way end in the old journal."""
        self._journal.changed.set()
        self.script, self._journal = self._empty_script(), Journal()
        await self.announce_health()

    async def read_journal(self, *, arrived: int, ended: int, stalled: int) -> list[Entry]:
        """Wait until the journal has reached these counts, and return a copy of its entries."""
        while not self._journal.has(arrived, ended, stalled):
            await self._journal.changed.wait()
        return self._journal.snapshot()

    def release_stalls(self) -> int:
        stalled = [scripted for _, scripted in self._scripted_calls() if scripted.is_stalled]
        for scripted in stalled:
            scripted.release()
        return len(stalled)

    def abort_stalls(self) -> None:
        """Abort the calls that are stalled, or whose rule will stall them."""
        for _, scripted in self._scripted_calls():
            if scripted.may_stall:
                scripted.abort()

    def idle_calls(self, *, with_places: bool) -> int:
        """Count the calls that a rule keeps open while the engine has no work for them."""
        idle = (scripted for call, scripted in self._scripted_calls() if call.submission is None)
        return sum(scripted.has_places == with_places for scripted in idle)

    async def watch_health(self, watcher: HealthWatcher) -> None:
        """Tell the watcher, now and at every change, whether the script lets the worker be well."""
        self._health_watchers.append(watcher)
        self._announced_unhealthy = self.script.is_unhealthy
        await watcher(not self.script.is_unhealthy)

    async def announce_health(self) -> None:
        if self._announced_unhealthy != self.script.is_unhealthy:
            self._announced_unhealthy = self.script.is_unhealthy
            for watcher in self._health_watchers:
                await watcher(not self.script.is_unhealthy)

    def _scripted_calls(self) -> Iterator[tuple[OpenCall, ScriptedCall]]:
        for call in self._calls if self._is_active else ():
            yield from ((call, wait) for wait in call.waits if isinstance(wait, ScriptedCall))

    def _empty_script(self) -> Script:
        return Script(self._deployment, self._has_in_band_errors)

    def _script_of(self, rules: Iterable[Rule]) -> Script:
        script = self._empty_script()
        try:
            for rule in rules:
                stop_if_cancelled()
                script.add(rule)
        except (TypeError, ValueError) as error:
            raise invalid(f"rules[{script.rule_count}]", str(error)) from None
        return script
