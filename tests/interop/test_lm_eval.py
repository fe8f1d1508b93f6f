"""Our model for lm-evaluation-harness, beside the harness's own `hf` model."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from sglang_ref_server.testing import Rule, Server
from sglang_scheduler import ServerError
from tests.support.hub import SMOLLM
from tests.support.paths import DOCS
from tests.support.servers import serve

MAX_LENGTH = 96
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a city in Spain"], "gold": 0},
    {"text": "Zwei Äpfel und ", "choices": ["drei 🍐", "\nvier"], "gold": 1},
    {"text": "Too long by far, so its start is lost. " * 12, "choices": ["yes", "no"], "gold": 0},
]
KINDS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold", "metric": "acc"},
    "loglikelihood_rolling": {"doc_to_target": "text", "metric": "bits_per_byte"},
    "generate_until": {
        "doc_to_target": "text",
        "metric": "exact_match",
        "generation_kwargs": {"until": ["\n", "e"], "max_gen_toks": 8, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def task_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    for kind, fields in KINDS.items():
        task = {
            "task": f"local_{kind}",
            "output_type": kind,
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(folder / "data.jsonl")},
                "cache_dir": str(folder / "cache"),
            },
            "test_split": "test",
            "doc_to_text": "text",
            "metric_list": [{"metric": fields["metric"]}],
        }
        task |= {name: value for name, value in fields.items() if name != "metric"}
        (folder / f"{kind}.yaml").write_text(json.dumps(task))
    return folder


@pytest.fixture(autouse=True)
def no_network_for_data(monkeypatch):
    import datasets

    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module", params=["tiny", pytest.param(SMOLLM, marks=pytest.mark.slow)])
def models(request):
    from lm_eval.models.huggingface import HFLM

    from sglang_scheduler.harness import SchedulerLM

    with serve(request.param) as server:
        folder = str(server.deployment.tokenizer_folder)
        ours = SchedulerLM(server.address, max_length=MAX_LENGTH)
        with ours.client:
            # torch's float32 softmax is off by a little at each token, which a long text adds up.
            types = {"dtype": "float32", "softmax_dtype": "float64"}
            yield ours, HFLM(folder, device="cpu", max_length=MAX_LENGTH, **types)


def answers(model, folder, kind, chat):
    from lm_eval import evaluate
    from lm_eval.tasks import TaskManager

    name = f"local_{kind}"
    tasks = TaskManager(include_path=str(folder), include_defaults=False).load([name])
    results = evaluate(model, tasks, bootstrap_iters=0, apply_chat_template=chat)
    return [each for sample in results["samples"][name] for (each,) in sample["resps"]]


@pytest.mark.parametrize("chat", [False, True], ids=["plain", "chat"])
def test_loglikelihoods_equal_those_of_the_hf_model(models, task_folder, chat):
    ours, theirs = (answers(model, task_folder, "multiple_choice", chat) for model in models)
    assert len(ours) == 6
    assert ours == [(pytest.approx(value, abs=1e-3), greedy) for value, greedy in theirs]


def test_rolling_loglikelihoods_equal_those_of_the_hf_model(models, task_folder):
    ours, theirs = (answers(each, task_folder, "loglikelihood_rolling", False) for each in models)
    assert len(ours) == 3
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("chat", [False, True], ids=["plain", "chat"])
def test_generated_texts_equal_those_of_the_hf_model(models, task_folder, chat):
    ours, theirs = (answers(model, task_folder, "generate_until", chat) for model in models)
    assert any(ours)
    assert ours == theirs


@pytest.mark.parametrize("protocol", ["sglang-api-v1", "vllm-native", "sglang-http"])
def test_a_native_service_gives_the_same_answers(tiny, task_folder, protocol):
    from sglang_scheduler.harness import SchedulerLM

    flags = {"http_port": 0} if protocol == "sglang-http" else {"protocol": protocol}
    with serve(**flags) as server:
        target = server.http_url or server.address
        pair = [SchedulerLM(each, max_length=MAX_LENGTH) for each in (target, tiny.address)]
        assert SchedulerLM(target).max_length > MAX_LENGTH
        for kind in KINDS:
            native, ours = (answers(model, task_folder, kind, False) for model in pair)
            assert native == ours != []


def test_the_harnesss_own_client_of_sglang_equals_its_hf_model(task_folder):
    from lm_eval.api.registry import get_model
    from lm_eval.models.huggingface import HFLM

    with serve(http_port=0) as server:
        folder, url = str(server.deployment.tokenizer_folder), f"{server.http_url}/generate"
        # No prompt is cut here, since the two models would cut them at different places.
        given = {"max_length": 600, "batch_size": 4}
        ours = get_model("sglang-generate")(base_url=url, model=folder, max_retries=1, **given)
        theirs = HFLM(folder, device="cpu", dtype="float32", softmax_dtype="float64", **given)
        found, expected = (
            {kind: answers(model, task_folder, kind, False) for kind in KINDS}
            for model in (ours, theirs)
        )
    # The client's `is_greedy` compares the wrong way round, so only its logprobs count.
    scores = [[score for score, _ in each["multiple_choice"]] for each in (found, expected)]
    assert len(scores[0]) == 6 and scores[0] == pytest.approx(scores[1], abs=1e-3)
    rolling = "loglikelihood_rolling"
    assert found[rolling] == pytest.approx(expected[rolling], rel=1e-5)
    assert any(found["generate_until"]) and found["generate_until"] == expected["generate_until"]


def test_a_prefilled_answer_is_left_open(models):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because "}]
    ours, theirs = (each.apply_chat_template(chat, add_generation_prompt=False) for each in models)
    assert ours == theirs


def test_a_setting_that_cannot_be_honoured_is_refused(models):
    from lm_eval.api.instance import Instance

    request = Instance("generate_until", {}, ("Hi", {"num_beams": 4, "max_gen_toks": 4}), 0)
    with pytest.raises(ValueError, match="num_beams"):
        models[0].generate_until([request])
    request = Instance("generate_until", {}, ("Hi", {"num_beams": 1, "max_gen_toks": 4}), 0)
    assert len(models[0].generate_until([request])) == 1


@pytest.mark.slow
def test_the_manuals_command_runs(tiny, task_folder, tmp_path):
    page = (DOCS / "guides" / "cli.md").read_text()
    command = page.partition("```console\n$ python")[2].partition("```")[0].replace("\\\n", "")
    command = command.replace("127.0.0.1:30000", tiny.address)
    command = command.replace("hellaswag", str(task_folder / "multiple_choice.yaml"))
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    shown = subprocess.check_output(
        [sys.executable, *command.split()], cwd=tmp_path, env=offline, text=True
    )
    assert "|local_multiple_choice|" in shown


def test_a_missing_extra_says_what_to_install():
    code = (
        "import runpy, sys; sys.modules['lm_eval'] = None; "
        "runpy.run_module('sglang_scheduler.harness', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    (needed,) = [each for each in metadata.requires("sglang-scheduler") if "lm-eval" in each]
    assert line.endswith(f"pip install '{needed.partition(';')[0]}'")


def test_only_the_harnesss_own_arguments_take_the_key_from_the_environment(monkeypatch):
    from sglang_scheduler.harness import SchedulerLM

    monkeypatch.setenv("SGLANG_API_KEY", "sesame")
    with Server(api_key="sesame") as server:
        assert SchedulerLM(server.address, api_key="sesame").max_length > 0
        assert SchedulerLM.create_from_arg_obj({"target": server.address}).max_length > 0
        with pytest.raises(ServerError, match="UNAUTHENTICATED"):
            SchedulerLM(server.address)


def generated(model, until=()):
    from lm_eval.api.instance import Instance

    settings = {"until": list(until), "max_gen_toks": 24, "do_sample": False}
    return model.generate_until([Instance("generate_until", {}, ("Hi", settings), 0)])[0]


def test_thinking_is_cut_off_as_by_the_hf_model(tiny):
    from lm_eval.models.huggingface import HFLM

    from sglang_scheduler.harness import SchedulerLM

    plain = SchedulerLM(tiny.address, max_length=MAX_LENGTH)
    whole, folder = generated(plain), str(tiny.deployment.tokenizer_folder)
    letter = next(each for each in whole if each.isascii() and each.isalpha())
    for end in (letter, ord(letter), str(ord(letter))):
        given = {"max_length": MAX_LENGTH, "think_end_token": end, "trust_remote_code": True}
        theirs = HFLM(folder, device="cpu", dtype="float32", **given)
        assert generated(SchedulerLM(tiny.address, **given)) == generated(theirs) != whole


def test_thinking_reaches_the_template_and_rules_out_scoring(tiny, tmp_path):
    from sglang_scheduler.harness import SchedulerLM

    folder = shutil.copytree(tiny.deployment.tokenizer_folder, tmp_path / "tokenizer")
    (folder / "chat_template.jinja").write_text("{{ enable_thinking }} {{ effort }}")
    given = {"tokenizer": str(folder), "chat_template_args": {"effort": "low"}}
    chat = [{"role": "user", "content": "Hi"}]
    quiet = SchedulerLM(tiny.address, enable_thinking=False, **given)
    thinking = SchedulerLM(tiny.address, enable_thinking=True, think_end_token="</think>", **given)
    assert [m.apply_chat_template(chat) for m in (quiet, thinking)] == ["False low", "True low"]
    with pytest.raises(ValueError, match="enable_thinking"):
        thinking.loglikelihood([])
    with pytest.raises(ValueError, match="think_end_token"):
        SchedulerLM(tiny.address, enable_thinking=True)


def test_pretrained_must_be_the_servers_model_and_a_special_token_can_end_thinking():
    from sglang_scheduler.harness import SchedulerLM

    with Server() as server:
        with pytest.raises(ValueError, match="pretrained is 'gpt2', but the server runs 'sim'"):
            SchedulerLM(server.address, pretrained="gpt2")
        server.script(Rule(text="Hm.<|im_start|> Yes. No"))
        model = SchedulerLM(server.address, pretrained="sim", think_end_token="<|im_start|>")
        assert generated(model, until=[" No"]) == "Yes."
