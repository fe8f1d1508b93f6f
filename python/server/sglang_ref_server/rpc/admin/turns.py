"""Runs work on the model between two steps, and turns its refusals into statuses."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from grpc import StatusCode

from ...backend import InputError, NoMemoryError, PeerError, Weights
from ...engine.load import Suspension
from ...engine.scheduler import Scheduler
from ...worker.errors import CallError, invalid
from ...worker.worker import Site

T = TypeVar("T")


class Turns:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.staging = asyncio.Lock()  # One update at a time holds a copy of the weights.

    @property
    def weights(self) -> Weights:
        if (weights := self._site.deployment.capabilities.weights) is None:
            raise CallError(StatusCode.FAILED_PRECONDITION, "sim has no tensors")
        return weights

    async def between_steps(self, work: Callable[[Scheduler], T], *, needs_weights: bool) -> T:
        def attempt(scheduler: Scheduler) -> T:
            if needs_weights and Suspension.WEIGHTS_RELEASED in scheduler.load().suspensions:
                problem = "the weights are released; call ResumeMemory first"
                raise CallError(StatusCode.FAILED_PRECONDITION, problem)
            return work(scheduler)

        with statuses("tensors"):
            return await self._site.worker.call(attempt)


@contextlib.contextmanager
def statuses(field: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise invalid(field, str(error)) from None
    except (NoMemoryError, MemoryError) as error:
        raise CallError(StatusCode.RESOURCE_EXHAUSTED, f"there is no room: {error}") from None
    except PeerError as error:
        raise CallError(StatusCode.ABORTED, f"the group failed: {error}") from None
