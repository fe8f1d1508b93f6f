"""A tokenizer whose decoder we cannot follow serves whatever needs no text from ids."""

import json
import shutil

import pytest

from sglang_scheduler import AdminClient, ServerError
from sglang_scheduler.script import Rule
from tests.support.servers import serve
from tests.support.upstream import PROMPT, completes, connect, refusal, request


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    with serve("sim") as plain:
        shutil.copytree(plain.deployment.tokenizer_folder, folder, dirs_exist_ok=True)
    file, decoder = folder / "tokenizer.json", {"type": "BPEDecoder", "suffix": "</w>"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"decoder": decoder}))
    with (
        serve("sim", tokenizer_path=str(folder), enable_admin=True) as server,
        connect(server.address) as stub,
        AdminClient(server.address) as admin,
    ):
        yield stub, admin


def test_sim_generates_and_the_journal_has_the_ids(served):
    stub, admin = served
    admin.reset()
    (complete,) = completes(stub.Generate(request(max_new_tokens=2000)))
    assert complete.finish_reason == "stop"
    assert [(call.prompt, call.prompt_ids) for call in admin.journal] == [("", tuple(PROMPT))]


@pytest.mark.parametrize(
    ("name", "value"), [("stop", ["x"]), ("regex", "a"), ("require_reasoning", True)]
)
def test_an_option_that_needs_text_is_refused_by_name(served, name, value):
    message = refusal(served[0].Generate(request(**{name: value})))
    assert message.partition(": ")[0].endswith(name) and "BPEDecoder" in message


@pytest.mark.parametrize("name", ["prompt", "prompt_prefix", "prompt_contains", "prompt_regex"])
def test_a_rule_on_the_prompts_text_is_refused_by_name(served, name):
    with pytest.raises(ServerError, match=f"{name} needs the prompt as text.*BPEDecoder"):
        served[1].script(Rule(delay_s=1, **{name: "a"}))


def test_a_rule_may_still_give_text(served):
    stub, admin = served
    admin.script(Rule(text="hi", times=1))
    assert completes(stub.Generate(request()))[0].output_ids[:2] == list(b"hi")
