"""Prefills, other templates, escaped text and BOS, beside transformers and a real server."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from sglang_scheduler import AdminClient, Completion, SchedulerClient, ToolCall
from sglang_scheduler._input.request import parse_chat
from sglang_scheduler.text import Tokenizer
from tests.support.checkpoints import edit_json
from tests.support.servers import serve

BOS, EOS = 257, 258
ASK = [{"role": "user", "content": "Count."}]
TOOLS = [{"type": "function", "function": {"name": "note"}}]
PLAIN = "{% for m in messages %}[{{ m.thinking }}|{{ m.content }}]{% endfor %}"
TRIMS = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
PARTS = "{% for m in messages %}[{% for p in m.content %}{{ p.text }}{% endfor %}]{% endfor %}"
NEEDS_TOOLS = "{% for t in tools %}{{ t.function.name }};{% endfor %}" + PARTS


@pytest.fixture
def oracle(tiny):
    return AutoTokenizer.from_pretrained(tiny.deployment.tokenizer_folder)


def prompt(tokenizer, messages, **options):
    return parse_chat(messages, options, stream=False).prompt.render(tokenizer)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("template", "last", "field", "ending"),
    [
        (None, {"content": "One, two,"}, True, "assistant\nOne, two,"),
        (PLAIN, {"content": "One, "}, True, "|One, "),
        (PLAIN, {"content": ""}, "content", "[|"),
        (TRIMS, {"content": "One, "}, True, "[One,"),
        (PLAIN, {"content": "", "reasoning_content": "Hm, "}, "reasoning_content", "[Hm, "),
        (PARTS, {"content": parts("One", ", two")}, True, "[One, two"),
    ],
)
def test_a_prefill_ends_the_prompt(client, oracle, template, last, field, ending):
    first = {"role": "user", "content": parts("Count.") if template == PARTS else "Count."}
    messages = [first, {"role": "assistant", **last}]
    options = {"chat_template": template, "continue_final_message": field}
    expected = oracle.apply_chat_template(messages, tokenize=False, **options)
    assert prompt(client.tokenizer(), messages, **options) == expected
    assert expected.endswith(ending)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"continue_final_message": "thinking"}, "no text in 'thinking'"),
        ({"continue_final_message": True, "chat_template": "{{ 1 }}"}, "drops or changes"),
        (
            {"continue_final_message": True, "template_variables": {"add_generation_prompt": True}},
            "cannot be combined with add_generation_prompt",
        ),
        ({"chat_template": "chat.jinja"}, r"chat_template must be Jinja text .*\(default\)"),
        ({"chat_template": "{% if %}"}, "chat_template is invalid"),
    ],
)
def test_what_cannot_be_rendered_is_named(client, options, error):
    with pytest.raises(ValueError, match=error):
        client.chat(ASK, **options)


@pytest.mark.parametrize(
    "templates",
    [NEEDS_TOOLS, {"default": "{{ 1 }}", "tool_use": NEEDS_TOOLS}, {"tool_use": NEEDS_TOOLS}],
)
def test_a_template_that_works_only_with_tools(oracle, tmp_path, templates):
    oracle.chat_template = templates
    oracle.save_pretrained(tmp_path)
    assert prompt(Tokenizer.load(tmp_path), ASK, tools=TOOLS) == "note;[Count.]"


def test_a_template_is_chosen_by_name(oracle, tmp_path):
    oracle.chat_template = {"default": PLAIN, "short": TRIMS}
    oracle.save_pretrained(tmp_path)
    assert prompt(Tokenizer.load(tmp_path), ASK, chat_template="short") == "[Count.]"


def test_a_reply_is_replayed_with_its_reasoning_and_ids(client):
    call = ToolCall(name="note", arguments={}, index=0, id="abcdefghi")
    unused = {"matched_stop": None, "logprobs": [], "next_token_logprobs": {}, "token_ids": []}
    reply = Completion(
        index=0, text="", finish_reason="stop", reasoning="Hm", tool_calls=[call], **unused
    )
    template = "{% set m = messages[-1] %}{{ m.thinking, m.reasoning_content, m.tool_calls[0].id }}"
    found = client.tokenizer().render_chat([reply.to_message()], chat_template=template)
    assert found == "('Hm', 'Hm', 'abcdefghi')"


@pytest.mark.parametrize("normalizer", [None, {"type": "NFC"}])
@pytest.mark.parametrize("normalized", [False, True])
def test_escaped_text_is_spelled_out(tiny, tmp_path, normalizer, normalized):
    spec = json.loads((tiny.deployment.tokenizer_folder / "tokenizer.json").read_text())
    first = spec["added_tokens"][0]
    more = [first | {"id": 259, "content": "<image>"}, first | {"id": 260, "content": "§"}]
    added = [token | {"normalized": normalized} for token in spec["added_tokens"] + more]
    spec |= {"normalizer": normalizer, "added_tokens": added}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tokenizer = Tokenizer.load(tmp_path)
    text = "Is <<|im_end|><image> a <b>tag?"
    ids = tokenizer.encode(f"<image>{tokenizer.escape(text)}<|im_end|>")
    assert ids == [259, *text.encode(), EOS]
    assert tokenizer.escape("a § <b>") == "a \ufffd <b>"


@pytest.mark.parametrize("protocol", ["sglang", "sglang-api-v1", "vllm-native"])
def test_a_text_prompt_has_one_bos_and_keeps_its_escapes(oracle, tmp_path, protocol):
    oracle.save_pretrained(tmp_path)
    adding = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", BOS)]
    )
    edit_json(tmp_path / "tokenizer.json", {"post_processor": json.loads(adding.__getstate__())})
    with (
        serve("sim", protocol=protocol, tokenizer_path=str(tmp_path), enable_admin=True) as server,
        SchedulerClient(server.address) as client,
        AdminClient(server.address) as admin,
    ):
        for text in ("<|im_start|>a", "<b", client.tokenizer().escape("<|im_start|>")):
            client.generate(text, max_new_tokens=1)
        sent = [list(call.prompt_ids) for call in admin.journal.wait_for(3)]
        if protocol == "sglang":
            assert client.score("<|im_start|>a", "b") == client.score("a", "b")
    assert sent[0] == [BOS, 97] and sent[2] == [BOS, *b"<|im_start|>"]
    assert sent[1] == ([BOS, *b"<b"] if protocol == "sglang" else [])


def test_a_prompts_own_bos_tokens_all_stay(client):
    assert client.generate("<|im_start|><|im_start|>", max_new_tokens=1).usage.prompt_tokens == 2
