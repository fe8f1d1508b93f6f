"""The options that say where the server is, and what a command says when a call fails."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import click

from sglang_scheduler import (
    AsyncSchedulerClient,
    SchedulerClient,
    SchedulerError,
    ServerError,
    Tls,
)
from sglang_scheduler._transport import Endpoint
from sglang_scheduler._wire.dialects import DIALECTS
from sglang_scheduler._wire.status import means_no_such_rpc
from sglang_scheduler.cli._terminal import one_line

_T = TypeVar("_T")
Command = Callable[..., None]
# A server's refusal or a bad argument raises one of these.
REQUEST_ERRORS = (SchedulerError, TypeError, ValueError)


@dataclass(frozen=True, slots=True)
class ServerOptions:
    """Where the server is and how to reach it. `settings` has the client's keywords."""

    target: str
    settings: dict[str, Any] = field(repr=False)  # The settings include secrets.

    def connect(self) -> SchedulerClient:
        return SchedulerClient(self.target, **self.settings)

    def connect_async(self) -> AsyncSchedulerClient:
        return AsyncSchedulerClient(self.target, **self.settings)

    def endpoint(self) -> Endpoint:
        """This is for a command that makes calls of its own, without a client."""
        access = {name: self.settings[name] for name in ("tls", "metadata", "api_key", "protocol")}
        return Endpoint(self.target, max_retries=0, **access)


def is_unreachable(error: Exception) -> bool:
    return isinstance(error, ServerError) and error.code.name == "UNAVAILABLE"


def if_offered(ask: Callable[[], _T]) -> _T | None:
    """Ask, or return None if the server has no such RPC, as on the oldest protocol."""
    try:
        return ask()
    except SchedulerError as error:
        if not means_no_such_rpc(error):
            raise
        return None


async def reach(client: AsyncSchedulerClient) -> None:
    """Raise unless the server answers."""
    try:
        await client.model_info()
    except SchedulerError as error:
        if not means_no_such_rpc(error):
            raise


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [each.partition("=") for each in given]
    if not all(key and equals for key, equals, _ in pairs):
        raise click.BadParameter("it must be KEY=VALUE")  # The value may be a secret.
    return {key.lower(): value for key, _, value in pairs}


_PEM = click.Path(exists=True, dir_okay=False)
_OPTIONS = (
    click.option(
        "--target",
        envvar="SGLANG_SCHEDULER_TARGET",
        show_envvar=True,
        default="127.0.0.1:30000",
        metavar="HOST:PORT",
        help="The worker, or http://HOST:PORT for HTTP. grpcs:// and https:// turn TLS on.",
    ),
    click.option(
        "--protocol",
        type=click.Choice(list(DIALECTS)),
        help="What the worker speaks. By default it is detected.",
    ),
    click.option("--tokenizer", help="A folder, file or hub name, in place of the server's."),
    click.option(
        "--vocab-size",
        type=click.IntRange(min=1),
        help="The model's vocabulary size, to check token ids if the server does not report it.",
    ),
    click.option("--tls", is_flag=True, help="Use TLS. The next three options imply it."),
    click.option("--tls-ca", type=_PEM, help="Trust these PEM roots."),
    click.option("--tls-cert", type=_PEM, help="The client's certificate, for mutual TLS."),
    click.option("--tls-key", type=_PEM, help="That certificate's private key."),
    click.option(
        "--api-key",
        envvar="SGLANG_API_KEY",
        show_envvar=True,
        metavar="KEY",
        help="The server's key. Other users can see a flag, but not the variable.",
    ),
    click.option(
        "--metadata",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_pairs,
        help="gRPC metadata, or an HTTP header, for every call. May be repeated.",
    ),
)


def with_server(command: Command) -> Command:
    """Add the options, pass a `ServerOptions` first, and turn a failure into one line."""

    @functools.wraps(command)
    def run(target: str, tls: bool, **values: Any) -> None:
        files = {f"{kind}_file": values.pop(f"tls_{kind}") for kind in ("ca", "cert", "key")}
        if bool(files["cert_file"]) != bool(files["key_file"]):
            raise click.UsageError("--tls-cert and --tls-key go together")
        names = ("protocol", "tokenizer", "vocab_size", "api_key", "metadata")
        settings = {name: values.pop(name) for name in names}
        settings["tls"] = Tls(**files) if any(files.values()) else tls
        try:
            command(ServerOptions(target, settings), **values)
        except BrokenPipeError:
            raise  # Click ends quietly, as `| head` expects.
        except (*REQUEST_ERRORS, OSError) as error:
            message = str(error)
            if is_unreachable(error):
                message = (
                    f"no server answers at {target}. Start one with `sglang-ref-server "
                    f"--model-path MODEL`, or name another with --target. ({error})"
                )
            elif isinstance(error, ServerError) and error.code.name == "UNAUTHENTICATED":
                message += " (give the server's key in --api-key or $SGLANG_API_KEY)"
            raise click.ClickException(one_line(message)) from error

    wrapped: Command = run
    for option in reversed(_OPTIONS):
        wrapped = option(wrapped)
    return wrapped
