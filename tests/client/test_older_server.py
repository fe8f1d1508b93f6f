"""A rule's field that the server is too old for is an error."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sglang_scheduler import AdminClient, AsyncAdminClient, Rule, UnsupportedError
from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.proto.admin import admin_pb2_grpc as stubs

OLD_RULE = Rule(text="a", unhealthy=True)


class FirstRelease(stubs.AdminServicer):
    """It takes any script, and says nothing of what it understood."""

    def SetScript(self, request, context):
        self.rules = request.rules
        return pb.SetScriptResponse()


@pytest.fixture(scope="module")
def old():
    servicer, server = FirstRelease(), grpc.server(ThreadPoolExecutor(1))
    stubs.add_AdminServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(None).wait()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt_regex", ""),
        ("probability", 0),
        ("reasoning", ""),
        ("tool_calls", [{"name": "ping"}]),
        ("logprobs", 0),
        ("embedding", [0]),
        ("load", {"waiting": 0}),
    ],
)
def test_the_field_is_named_and_the_misread_script_is_gone(old, field, value):
    with AdminClient(old.address) as admin:
        admin.script(OLD_RULE)
        assert len(old.rules) == 1
        with pytest.raises(UnsupportedError, match=rf"rules\[1\]: {field} needs a newer"):
            admin.script(OLD_RULE, Rule(**{field: value}))
    assert not old.rules


def test_the_async_client_does_the_same(old):
    async def script():
        async with AsyncAdminClient(old.address) as admin:
            await admin.script(Rule(prompt_regex="a"))

    with pytest.raises(UnsupportedError, match=r"rules\[0\]: prompt_regex needs a newer"):
        asyncio.run(script())
    assert not old.rules
