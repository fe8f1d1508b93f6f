"""Go gets a working tokenizer and template from a server that has only a GGUF file."""

import pytest

from sglang_scheduler import SchedulerClient
from tests.go.tokenizing import assert_same, strings
from tests.support.gguf_files import tiny_gguf
from tests.support.servers import serve


@pytest.mark.thorough
def test_go_chats_with_a_gguf_model_as_python_does(drive, tmp_path):
    messages = [{"role": "user", "content": "Größe 12"}]
    settings = {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.add_bos_token": True}
    path = tiny_gguf(tmp_path / "tiny.gguf", metadata=settings)
    with serve(path) as server, SchedulerClient(server.address) as client:
        (in_python,) = client.chat(messages, temperature=0, max_new_tokens=3).completions
        folder = server.deployment.tokenizer_path
        (in_go,) = drive(folder, [{"target": server.address, "chat": {"messages": messages}}])
        assert in_go["ids"] == list(in_python.token_ids)
        assert_same(drive, f"{folder}/tokenizer.json", strings(0, 200))
