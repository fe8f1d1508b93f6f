"""Text that the server tokenizes: prompts, pairs and the outputs of rules."""

import asyncio
import signal

import grpc
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from sglang_ref_server.backend import LONG_TEXT_CHARS
from sglang_ref_server.worker.errors import ErrorKind
from sglang_ref_server.worker.tokenizing import TextEncoder
from sglang_scheduler.script import Rule
from tests.support import foreign, vllm
from tests.support.servers import serve
from tests.support.upstream import connect, pb, refusal
from tests.support.workers import bare_worker, failure, in_event_loop, start, until

LONG = "é<|im_end|> a" * (LONG_TEXT_CHARS // 10)


@in_event_loop
async def test_a_long_text_gets_the_same_tokens_and_its_process_ends_with_its_caller():
    async with bare_worker() as worker:
        encode, tokenizer = worker.deployment.encode_text, worker.deployment.tokenizer
        assert list(encode(LONG)) == tokenizer.encode(LONG)
        process = encode._child._process
        process.send_signal(signal.SIGSTOP)  # So the next long text never ends.
        slow = [start(worker, f"long {number}", LONG) for number in range(4)]
        await until(encode._child._turn.locked)
        assert await start(worker, "short", "hello")
        for task in slow:
            task.cancel()
        await until(lambda: process.returncode is not None)

        slow = asyncio.create_task(worker.scripting.set_rules([Rule(text=LONG * 50)]))
        await until(lambda: encode._child._process is not process)
        encode._child._process.kill()  # The kernel does so when it has no memory left.
        assert (await failure(slow)).kind is ErrorKind.EXHAUSTED


@pytest.mark.slow
def test_the_length_of_a_prompt():
    with serve("sim", protocol="vllm") as server, vllm.connect(server.address) as stub:
        text = "a" * 4_000_000
        assert vllm.generate(stub, text, truncate_prompt_tokens=9).prompt_tokens == 9
        message = refusal(stub.Generate(vllm.request(text + "a", truncate_prompt_tokens=9)))
        assert "4000001 characters, but the limit is 4000000" in message


@pytest.mark.slow
def test_the_length_of_a_pair(tmp_path):
    folder = foreign.write_causal("llama", tmp_path, AutoModelForSequenceClassification)
    first, second = "a" * 600_000, "é" * 400_000
    tokens = len(AutoTokenizer.from_pretrained(folder)(first, second)["input_ids"])
    with serve(folder) as server, connect(server.address) as stub:
        for more, problem in (("", f"has {tokens} tokens"), ("a", "has 1000001 characters")):
            asked = {"texts": [first, second + more], "is_cross_encoder": True}
            with pytest.raises(grpc.RpcError, match=problem):
                stub.Embed(pb.EmbedRequest(request_id="e", **asked))


@in_event_loop
async def test_a_long_text_is_tokenized_after_its_folder_has_gone(tmp_path):
    async with bare_worker() as worker:
        tokenizer = worker.deployment.tokenizer
        assert TextEncoder(tokenizer, tmp_path / "gone")(LONG) == tokenizer.encode(LONG)
