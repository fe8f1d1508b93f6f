import contextlib

import grpc
import pytest

from sglang_scheduler import AdminClient
from sglang_scheduler._recording import file
from tests.support import recording
from tests.support.replaying import replay


@pytest.fixture
def play(tmp_path):
    """Replays the given calls. The server has a `channel`, `admin`, and `send(method, message)`."""

    def start(*calls, **flags):
        file.write(path := tmp_path / "calls.jsonl", calls)
        server = stack.enter_context(replay(path, **flags))
        server.channel = channel = stack.enter_context(grpc.insecure_channel(server.address))
        server.admin = stack.enter_context(AdminClient(server.address))
        server.send = lambda method, sent: recording.send(channel, method, [as_bytes(sent)])
        server.open = lambda method, sent, **options: channel.unary_stream(method)(
            as_bytes(sent), **options
        )
        return server

    def as_bytes(message):
        return message if isinstance(message, bytes) else message.SerializeToString()

    with contextlib.ExitStack() as stack:
        yield start
