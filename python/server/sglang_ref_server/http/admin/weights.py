"""The routes that replace and name the weights."""

from typing import Any

from ...front_end import weights
from ...worker.control.groups import GroupParams, TensorSpec
from ...worker.errors import invalid
from ..fields import Fields, typed_list
from ..route import Answer, Call, Route, Served
from .conventions import admin_route, failed, note_hints, selector, succeeded


def routes(served: Served) -> list[Route]:
    handlers = _Handlers(served)
    return [
        admin_route("/update_weight_version", handlers.set_version, failed),
        admin_route("/update_weights_from_disk", handlers.from_disk, _failed_from_disk),
        admin_route("/init_weights_update_group", handlers.join_group, failed),
        admin_route("/destroy_weights_update_group", handlers.leave_group, failed),
        admin_route("/begin_weight_update", handlers.begin, failed),
        admin_route("/update_weights_from_distributed", handlers.from_group, failed),
        admin_route("/end_weight_update", handlers.end, failed),
        admin_route("/update_weights_from_tensor", _refuse_tensors, failed),
        admin_route("/update_weights_from_ipc", _refuse_ipc, failed),
    ]


class _Handlers:
    def __init__(self, served: Served) -> None:
        self._calls, self._ignored = weights.WeightCalls(served.worker), served.ignored

    async def set_version(self, call: Call) -> Answer:
        body = call.body()
        version, aborts = body.need("new_version", str), body.get("abort_all_requests", bool, True)
        message = await self._calls.set_version(version, abort_all_requests=aborts)
        return succeeded(message, new_version=version)

    async def from_disk(self, call: Call) -> Answer:
        body = call.body()
        note_hints(self._ignored, body, *weights.DISK_HINTS)
        message = await self._calls.from_disk(body.need("model_path", str), self._options(body))
        return succeeded(message, num_paused_requests=0)

    async def join_group(self, call: Call) -> Answer:
        body = call.body()
        params = GroupParams(
            group_name=_group_name(body),
            master_address=body.need("master_address", str),
            master_port=body.need("master_port", int),
            rank=body.need("rank_offset", int),
            world_size=body.need("world_size", int),
            backend=body.get("backend", str, ""),
        )
        return succeeded(await self._calls.join_group(params))

    async def leave_group(self, call: Call) -> Answer:
        return succeeded(await self._calls.leave_group(_group_name(call.body())))

    async def begin(self, call: Call) -> Answer:
        return succeeded(await self._calls.begin(selector(call.body())))

    async def from_group(self, call: Call) -> Answer:
        """SGLang 1.0.1 wants a begin before this, but published trainers send none."""
        body = call.body()
        weights.check_selector(selector(body))
        specs, options = _specs(body), self._options(body)
        return succeeded(await self._calls.from_group(_group_name(body), specs, options))

    async def end(self, call: Call) -> Answer:
        call.body()  # SGLang wants an object here, although it has no fields.
        return succeeded(await self._calls.end())

    def _options(self, body: Fields) -> weights.UpdateOptions:
        note_hints(self._ignored, body, *weights.UPDATE_HINTS)
        if not body.get("flush_cache", bool, True):
            self._ignored.note("flush_cache")  # KV from other weights is never shared.
        return weights.UpdateOptions(
            load_format=body.get("load_format", str, ""),
            weight_version=body.get("weight_version", str, ""),
            abort_all_requests=body.get("abort_all_requests", bool, False),
        )


def _failed_from_disk(status: int, message: str) -> Any:
    return {**failed(status, message), "num_paused_requests": 0}


def _group_name(body: Fields) -> str:
    return body.get("group_name", str, weights.DEFAULT_GROUP)


def _specs(body: Fields) -> list[TensorSpec]:
    weights.check_columns(*(len(body.need(name, list)) for name in ("names", "dtypes", "shapes")))
    names, dtypes = body.list_of("names", str), body.list_of("dtypes", str)
    shapes = (
        typed_list(f"shapes[{place}]", shape, int)
        for place, shape in enumerate(body.need("shapes", list))
    )
    return list(map(TensorSpec, names, dtypes, shapes))


# The bodies of these two would have us open a socket or a file of the caller's choice.
_INSTEAD = "use /update_weights_from_disk or /update_weights_from_distributed"


async def _refuse_tensors(_: Call) -> Answer:
    raise invalid("serialized_named_tensors", f"this server reads no pickled handles; {_INSTEAD}")


async def _refuse_ipc(_: Call) -> Answer:
    raise invalid("zmq_handles", f"this server reads no pickled handles; {_INSTEAD}")
