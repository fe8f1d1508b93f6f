"""The routes of the prefix cache's tier on disk, which SGLang calls HiCache's storage back end."""

from collections.abc import Awaitable

from ..worker import checks
from ..worker.disk.settings import DiskSettings
from ..worker.errors import CallError
from .errors import status_of
from .route import Answer, Audience, Call, Json, Route, Served, Text

_PATH = "/hicache/storage-backend"
_CONFIG = "hicache_storage_backend_extra_config_json"
_PREFETCH, _WRITE = "hicache_storage_prefetch_policy", "hicache_write_policy"
_POLICIES = {
    _PREFETCH: ("timeout", "best_effort", "wait_complete"),
    _WRITE: ("write_through", "write_back", "write_through_selective"),
}
_SERVED = ("timeout", "write_through", "write_back")  # The others change only the speed.


def routes(served: Served) -> list[Route]:
    disk = served.worker.disk

    async def status(_: Call) -> Answer:
        settings = disk.settings
        return Json(
            {
                "hicache_storage_backend": "file" if disk.is_attached else None,
                "hicache_storage_backend_extra_config": settings.extra_config,
                _PREFETCH: "timeout",
                _WRITE: "write_through" if settings.writes_through else "write_back",
            }
        )

    async def attach(call: Call) -> Answer:
        body = call.body()
        backend, config = body.need("hicache_storage_backend", str), body.get(_CONFIG, str, None)
        policies = {name: body.need(name, str) for name in _POLICIES if body.has(name)}

        async def change() -> None:
            checks.one_of("hicache_storage_backend", backend, ("file",))
            for name, policy in policies.items():
                if checks.one_of(name, policy, _POLICIES[name]) not in _SERVED:
                    served.ignored.note(f"{name}={policy}")
            writes_through = disk.settings.writes_through
            if _WRITE in policies:
                writes_through = policies[_WRITE] != "write_back"
            settings = DiskSettings(extra_config=config, writes_through=writes_through)
            await disk.attach(settings, _CONFIG)

        return await _told(change(), "attach", "HiCache storage backend attached.")

    async def detach(_: Call) -> Answer:
        return await _told(disk.detach(), "detach", "HiCache storage backend detached.")

    async def clear(_: Call) -> Answer:
        return await _told(disk.clear(), "clear", "Hierarchical cache storage backend cleared.")

    return [
        Route(_PATH, status, ("GET",), Audience.OPERATORS),
        Route(_PATH, attach, ("PUT",), Audience.ADMINS),
        Route(_PATH, detach, ("DELETE",), Audience.ADMINS),
        Route(f"{_PATH}/clear", clear, audience=Audience.OPERATORS),
    ]


async def _told(change: Awaitable[None], verb: str, success: str) -> Text:
    try:
        await change
    except CallError as error:
        return Text(
            f"Failed to {verb} HiCache storage backend.\n{error.message}\n", status_of(error)
        )
    return Text(f"{success}\n")
