"""What the client does for a server of sglang 0.5.3rc0 that the golden tables cannot show."""

import re

import pytest

from sglang_scheduler import ProtocolError
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import A


@pytest.mark.parametrize(
    ("options", "aborted"),
    [({}, "(ID)"), ({"n": 3}, r"(ID) \1-1 \1-2"), ({"n": 2, "request_id": "job"}, "job-1")],
)
def test_an_unstreamed_call_that_cannot_be_read_is_aborted_by_its_exact_ids(
    server, connect, options, aborted
):
    server.scripts = {"Generate": [b"\xff"], "Abort": [pb.AbortResponse()]}
    with pytest.raises(ProtocolError):
        connect(server.address, protocol="sglang-0.5.3rc0").generate([A], **options)
    ids = sorted(request.request_id for method, request in server.calls if method == "Abort")
    assert re.fullmatch(aborted.replace("ID", "[0-9a-f]{32}"), " ".join(ids))
