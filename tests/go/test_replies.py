"""Go reads the real server's scripted replies, on every protocol."""

import json
import shutil
from functools import partial

import pytest

from sglang_scheduler import AdminClient, Rule
from sglang_scheduler.text import Tokenizer
from tests.support.servers import serve

TOOL = {"name": "note", "parameters": {"properties": {"count": {"type": "integer"}}}}
CHAT = {
    "messages": [{"role": "user", "content": "Go on."}],
    "tools": [{"type": "function", "function": TOOL}],
}
# A special token opens a call, and EOS is what closes it.
OWN_CALLS = {
    "open_pattern": r"<\|im_start\|>(?P<name>\w+)\n",
    "close": "<|im_end|>",
    "content": "kv-lines",
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
OWN = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {"tool_calls": OWN_CALLS, "content": {}},
}
OTHERS = ["sglang-smg", "sglang-0.5.6", "sglang-0.5.3rc2", "sglang-0.5.3rc0", "vllm"]
OTHERS += ["sglang-api-v1", "vllm-native"]


def parts_of(message):
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", [])]
    return message.get("reasoning_content", ""), message["content"], calls


@pytest.mark.parametrize(
    "protocol", ["sglang", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_a_scripted_reply_is_read(tiny, read_in_go, tmp_path, protocol):
    folder = shutil.copytree(tiny.deployment.tokenizer_folder, tmp_path / "tokenizer")
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"response_template": OWN}))
    text = "<think>Hm.</think>So<|endoftext|>.<|im_start|>note\ncount: 7<|im_end|>"
    ids = Tokenizer.load(folder).encode(text, add_special_tokens=False)
    tags = "<tool_call><function=note><parameter=count>7</parameter></function></tool_call>"
    noted = [("note", '{"count":7}')]
    with (
        serve(protocol=protocol, tokenizer_path=str(folder), enable_admin=True) as server,
        AdminClient(server.address) as admin,
    ):
        local = folder if protocol.startswith("sglang-0.5") else ""  # These send no tokenizer.
        read = partial(read_in_go, address=server.address, folder=local)
        admin.script(Rule(tokens=ids))
        requests = [{"N": 2}, {"MaxNewTokens": len(ids) - 1}]
        both, (cut,) = read([{"chat": CHAT, "request": r} for r in requests])
        assert [*map(parts_of, both)] == [("Hm.", "So.", noted)] * 2
        assert parts_of(cut) == ("Hm.", "So.<|im_start|>note\ncount: 7", [])

        admin.script(Rule(text=f"<|channel>thought\nHm.<channel|>{tags}More"))
        case = {"chat": CHAT, "tools": "qwen3_coder", "reasoning": "gemma4"}
        ((stopped,),) = read([case | {"request": {"Stop": ["</tool_call>"]}}])
        assert parts_of(stopped) == ("Hm.", "", noted)
