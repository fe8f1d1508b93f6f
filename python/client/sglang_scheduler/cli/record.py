"""`record`: a proxy in front of a worker, which appends each call to a file."""

import asyncio
import contextlib
import re
import signal
from pathlib import Path

import click

from sglang_scheduler._recording.proxy import proxying
from sglang_scheduler._recording.recorder import MAX_CALL_BYTES, Recorder
from sglang_scheduler._transport import Endpoint, is_local
from sglang_scheduler.cli._server_options import ServerOptions, with_server
from sglang_scheduler.cli._terminal import note, one_line

_ADDRESS = re.compile(r"(?:([\w.-]+|\[[0-9A-Fa-f:.]+\]):)?(\d{1,5})", re.ASCII)


def _host_and_port(_: click.Context, __: click.Parameter, given: str) -> tuple[str, int]:
    if not (found := _ADDRESS.fullmatch(given)) or int(found[2]) > 65535:
        raise click.BadParameter("it must be PORT or HOST:PORT, with a port from 0 to 65535")
    return found[1] or "127.0.0.1", int(found[2])


@click.command()
@click.option(
    "--listen",
    required=True,
    metavar="[HOST:]PORT",
    callback=_host_and_port,
    help="Where callers connect. The host is 127.0.0.1 unless given. Port 0 picks a free one.",
)
@click.option(
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The recording. If it exists, the calls are added to it.",
)
@click.option(
    "--max-call-mb",
    type=click.IntRange(1),
    default=MAX_CALL_BYTES >> 20,
    help="The most that is stored of one call, in MiB. The rest only passes through.",
)
@with_server
def record(server: ServerOptions, listen: tuple[str, int], output: Path, max_call_mb: int) -> None:
    """Pass gRPC calls on to a worker, and record them until Ctrl-C.

    A caller's metadata passes through, and is never stored. --api-key and --metadata are added to
    the calls that lack them.
    """
    target = _endpoint(server)
    host, port = listen
    address = re.sub("^grpcs?://|/+$", "", server.target)
    if is_local(host) and is_local(address) and address.endswith(f":{port}"):
        raise click.UsageError(f"--listen needs another port than --target, which has {port}")
    recorder = Recorder(output, max_call_mb << 20)
    with contextlib.suppress(KeyboardInterrupt):  # Windows has no signal handlers in asyncio.
        asyncio.run(_serve(host, port, target, recorder))
    if recorder.failure is not None:
        raise click.ClickException(one_line(f"{output} is incomplete: {recorder.failure}"))
    note(f"Recorded {recorder.calls} call{'s' * (recorder.calls != 1)} in {output}.")


def _endpoint(server: ServerOptions) -> Endpoint:
    settings = server.settings
    for name in ("protocol", "tokenizer", "vocab_size"):
        if settings[name] is not None:
            flag = f"--{name.replace('_', '-')}"
            raise click.UsageError(f"record passes bytes on as they are, so it takes no {flag}")
    endpoint = server.endpoint()
    if endpoint.http is not None:
        raise click.UsageError("record is a proxy for gRPC, so --target must be HOST:PORT")
    return endpoint


async def _serve(host: str, port: int, target: Endpoint, recorder: Recorder) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        with contextlib.suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with proxying(f"{host}:{port}", target, recorder) as port:
        if host in ("0.0.0.0", "[::]") or not is_local(host):
            note("Warning: whoever can reach this port reaches the worker as you, without TLS.")
        click.echo(f"Recording on {host}:{port}")
        await stopping.wait()
