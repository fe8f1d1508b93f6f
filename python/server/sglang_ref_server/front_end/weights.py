"""SGLang's calls that replace and name the weights, whatever their transport."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..worker import checks, limits
from ..worker.control.groups import GroupParams, TensorSpec
from ..worker.errors import CallError, ErrorKind, Infeasible, invalid
from ..worker.worker import Worker

DEFAULT_GROUP = "weight_update_group"
# These fields of an update leave the weights as they would be without them.
UPDATE_HINTS = ("torch_empty_cache",)
DISK_HINTS = ("is_async", "keep_pause", "recapture_cuda_graph", "token_step", "manifest")

# The worker's errors start with its own name for the value at fault.
_FIELD_NAMES = {"path": "model_path", "rank": "rank_offset", "tensors": "names, dtypes, shapes"}


@dataclass(frozen=True, slots=True, kw_only=True)
class UpdateOptions:
    load_format: str
    weight_version: str  # If it is empty, the version stays as it is.
    abort_all_requests: bool


class WeightCalls:
    """Each call returns a sentence on what it did, or raises `Infeasible` if it tried and failed.

    It belongs to the event loop.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker, self._weights = worker, worker.weights

    async def set_version(self, new_version: str, *, abort_all_requests: bool) -> str:
        checks.version("new_version", checks.name("new_version", new_version))
        if abort_all_requests:
            self._worker.abort_all()
        await self._weights.set_version(new_version)
        return f"the weights are now called {new_version}"

    async def from_disk(self, model_path: str, options: UpdateOptions) -> str:
        checks.one_of("load_format", options.load_format or "auto", ("auto", "safetensors"))
        version = self._prepare(options)
        with as_infeasible():
            return _updated(await self._weights.from_folder(model_path, version))

    async def join_group(self, params: GroupParams) -> str:
        self._weights.check_backend(params.backend)
        with as_infeasible():
            await self._weights.join_group(params)
        return "joined the group"

    async def leave_group(self, group_name: str) -> str:
        with as_infeasible():
            await self._weights.leave_group(group_name)
        return "left the group"

    async def begin(self, selector: str) -> str:
        check_selector(selector)
        if self._weights.is_series_open:
            raise Infeasible(ErrorKind.WRONG_STATE, "an update is open; end it first")
        self._weights.is_series_open = True
        return "the update is open"

    async def from_group(
        self, group_name: str, specs: Sequence[TensorSpec], options: UpdateOptions
    ) -> str:
        if options.load_format:
            checks.one_of("load_format", options.load_format, ("flattened_bucket",))
        version, is_flat = self._prepare(options), bool(options.load_format)
        with as_infeasible():
            await self._weights.from_group(group_name, specs, version, is_flat=is_flat)
        return _updated(version)

    async def end(self) -> str:
        if not self._weights.is_series_open:
            raise Infeasible(ErrorKind.WRONG_STATE, "no update is open; begin one first")
        self._weights.is_series_open = False
        return "the update is closed"

    def _prepare(self, options: UpdateOptions) -> str:
        """Return the new weights' version."""
        version = checks.version("weight_version", options.weight_version)
        if options.abort_all_requests:
            self._worker.abort_all()
        return version or self._worker.engine.load.weight_version


def check_selector(selector: str) -> None:
    checks.one_of("selector", selector or "all", ("all", "target"))  # There is no draft model.


def check_columns(names: int, dtypes: int, shapes: int) -> None:
    """Check the lengths of the lists that describe a broadcast, before their entries are read."""
    checks.count("names", names, limits.TENSORS)
    if not names == dtypes == shapes:
        raise invalid(_FIELD_NAMES["tensors"], "must have the same length")


@contextlib.contextmanager
def as_infeasible() -> Iterator[None]:
    """Report the worker's errors as SGLang does: all alike, and with its names for the fields."""
    try:
        yield
    except CallError as error:
        if error.kind is ErrorKind.UNAVAILABLE:
            raise
        field, colon, problem = error.message.partition(": ")
        message = _FIELD_NAMES.get(field, field) + colon + problem
        raise Infeasible(ErrorKind.INVALID, message) from None


def _updated(version: str) -> str:
    return f"the weights are updated, and are called {version}"
