"""The cases of tests/golden/text.json, which the Go client must pass too."""

import json

import pytest

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.text import Tokenizer
from tests.support.fake_scheduler import sample, zipped
from tests.support.paths import ROOT

GOLDEN = json.loads((ROOT / "tests/golden/text.json").read_text("utf-8"))
IDS = GOLDEN["tokenizer"]["model"]["vocab"]


@pytest.mark.parametrize("server_stops", [True, False])
def test_an_output_is_decoded_after_its_prompt(server, connect, server_stops):
    assert GOLDEN["version"] == 1
    info = pb.GetServerInfoResponse()
    info.server_args["skip_tokenizer_init"] = not server_stops
    server.scripts["GetServerInfo"] = [info]
    tokenizer = Tokenizer.from_archive(zipped({"tokenizer.json": json.dumps(GOLDEN["tokenizer"])}))
    client = connect(tokenizer=tokenizer)
    for case in GOLDEN["cases"]:
        prompt, output = ([IDS[token] for token in case[key]] for key in ("prompt", "output"))
        kept = output[: case.get("kept")]
        server.play(*sample(kept if server_stops else output))
        options = {name: case.get(name) for name in ("stop", "regex")}
        options["skip_special_tokens"] = not case.get("keep_special_tokens")
        *deltas, last = client.stream(prompt, decode=True, **options)
        streamed = "".join(delta.text for delta in deltas)
        assert (streamed, last.text, last.token_ids) == (case["text"],) * 2 + (kept,), case["name"]
