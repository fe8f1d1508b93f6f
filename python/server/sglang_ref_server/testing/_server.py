"""A started server and its workers, with the clients that they hand out."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

import sglang_scheduler  # The package loads its clients, and gRPC with them, on first use.

from ._process import Process, Ready

if TYPE_CHECKING:
    from typing_extensions import Self

    from sglang_scheduler import (
        AdminClient,
        AsyncSchedulerClient,
        Journal,
        Rule,
        SchedulerClient,
        Tls,
    )


class Worker:
    """One port of a server, with a script, a journal and a cache of its own.

    `address` is `HOST:PORT`, and `facts` has the pairs of its ready line, such as "metrics_port".
    """

    def __init__(
        self, ready: Ready, protocol: str, access: dict[str, Any], admin_key: object
    ) -> None:
        self.address = ready.address
        self.facts = ready.facts
        self._client_options: dict[str, Any] = {"protocol": protocol, "max_retries": 0}
        self._access = access
        self._admin_access = {} if admin_key is None else {"api_key": admin_key}
        self._clients = contextlib.ExitStack()

    @property
    def http_url(self) -> str:
        """Where SGLang's HTTP API is served, if the server was given `http_port`."""
        if "http_port" not in self.facts:
            raise ValueError("this server has no HTTP port: give Server http_port=0")
        scheme = "http" if self._access["tls"] is False else "https"
        return f"{scheme}://{self.address.rpartition(':')[0]}:{self.facts['http_port']}"

    @cached_property
    def admin(self) -> AdminClient:
        return sglang_scheduler.AdminClient(self.address, **self._with_access(self._admin_access))

    @property
    def journal(self) -> Journal:
        return self.admin.journal

    def client(self, **options: Any) -> SchedulerClient:
        """Return a new client that never retries. It is closed with the server, or by `reset`."""
        options = self._with_access(self._client_options | options)
        client = sglang_scheduler.SchedulerClient(self.address, **options)
        return self._clients.enter_context(client)

    def async_client(self, **options: Any) -> AsyncSchedulerClient:
        """Like `client`, for asyncio."""
        options = self._with_access(self._client_options | options)
        client = sglang_scheduler.AsyncSchedulerClient(self.address, **options)
        self._clients.callback(_close_from_outside, client)
        return client

    def script(self, *rules: Rule) -> None:
        """Replace the rules. The first that a call meets wins."""
        self.admin.script(*rules)

    def release_stalls(self) -> int:
        """Let the calls that are stalled now go on, and return their number."""
        return self.admin.release_stalls()

    def _with_access(self, options: dict[str, Any]) -> dict[str, Any]:
        options = self._access | options
        if options["tls"] is None:
            raise ValueError("this server uses TLS: give Server client_tls=Tls(ca_file=...)")
        return options

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self.address}>"


class Server(Worker):
    """Starts `sglang-ref-server` on a free loopback port, and returns once it is ready.

    `flags` are the command's, with underscores: True for a switch, a list to repeat one. The server
    stands for its first worker, and `workers` has them all. Leaving a `with` block ends it, and so
    does the end of this process. Raises `StartError` with the server's own message.

    Its clients send `api_key` if that is among the flags, and use `client_tls` with `tls_cert`.
    `admin` sends `admin_api_key` instead, if that is given.

    With `replay`, it answers from that recording and has no model. `reset` then starts it over.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] = "sim",
        *,
        workers: int = 1,
        protocol: str = "sglang",
        start_timeout_s: float | None = 120.0,
        client_tls: Tls | None = None,
        replay: str | os.PathLike[str] | None = None,
        **flags: object,
    ) -> None:
        if not isinstance(workers, int) or workers < 1:
            raise ValueError(f"workers must be a whole number from 1, got {workers!r}")
        defaults = {
            "model_path": model_path,
            "workers": workers,
            "protocol": protocol,
            "host": "127.0.0.1",
            "port": 0,
            "enable_admin": True,
            "stop_on_stdin_close": True,
        }
        if replay is not None:
            defaults["replay"] = replay
            # The recording stands in for these, so the server hears only of a caller's own choice.
            for name, usual in (("model_path", "sim"), ("protocol", "sglang")):
                if defaults[name] == usual:
                    del defaults[name]
        if flags.get("enable_metrics"):
            defaults["metrics_port"] = 0
        if flags.get("disaggregation_mode") == "prefill":
            defaults["disaggregation_bootstrap_port"] = 0
        self._process = Process(defaults | flags, workers, start_timeout_s)
        self._log_start = 0
        first, *others = self._process.ready
        protocol = first.facts.get("protocol", protocol)
        tls = client_tls if flags.get("tls_cert") else False
        access = {"tls": tls, "api_key": flags.get("api_key")}
        admin_key = flags.get("admin_api_key")
        super().__init__(first, protocol, access, admin_key)
        self.workers: tuple[Worker, ...] = (
            self,
            *(Worker(ready, protocol, access, admin_key) for ready in others),
        )
        self.pid = self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.is_running()

    @property
    def log(self) -> str:
        """What the server has logged since its start or the last `reset`."""
        return self._process.log(self._log_start).decode(errors="replace")

    def reset(self) -> None:
        """Close the clients, abort every call, and empty each script, journal and prefix cache."""
        for worker in self.workers:
            worker._clients.close()
            worker.admin.reset()
        self._log_start = self._process.log_size()

    def stop(self, *, grace_s: float = 1.0) -> None:
        """Shut down as on SIGTERM, and wait. Calls still open after `grace_s` are aborted."""
        self._process.stop(grace_s)

    def kill(self) -> None:
        """End the process at once, as a crash would. Clients stay open, and see it gone."""
        self._process.kill()

    def close(self) -> None:
        """Close the clients, and stop."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.stop)
            for worker in self.workers:
                stack.push(worker._clients)
                if "admin" in vars(worker):
                    stack.push(worker.admin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _close_from_outside(client: AsyncSchedulerClient) -> None:
    """Close an async client without awaiting it: its loop may be our caller's, or closed."""

    def close() -> None:
        with contextlib.suppress(RuntimeError):  # A cancelled call could not tell its loop.
            asyncio.run(client.close())

    try:
        asyncio.get_running_loop().create_task(client.close())
    except RuntimeError:
        thread = threading.Thread(target=close)  # asyncio.run would unset this thread's loop.
        thread.start()
        thread.join()
