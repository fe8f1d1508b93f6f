"""Where a client gets its tokenizer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from sglang_scheduler import (
    AsyncSchedulerClient,
    ProtocolError,
    SchedulerClient,
    ServerError,
    TokenizerError,
)
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import HELLO_WORLD, complete, status, tokenizer_pieces, zipped
from tests.support.vocabularies import BYTE_FALLBACK, as_json

ARCHIVE = zipped({"tokenizer.json": as_json(BYTE_FALLBACK)})


@pytest.fixture(autouse=True)
def scripts(server):
    server.play(complete([5]))
    server.scripts["GetTokenizer"] = tokenizer_pieces(ARCHIVE)


def test_token_ids_need_no_tokenizer(server, connect):
    connect().generate([1, 2], stop="x")
    assert [name for name, _ in server.calls] == ["Generate"]


def test_the_callers_tokenizer_comes_first(server, connect, gpt2_folder):
    connect(tokenizer=gpt2_folder).generate("Hello world")
    assert [name for name, _ in server.calls] == ["Generate"]
    assert server.requests()[0].tokenized.input_ids == HELLO_WORLD


def test_the_servers_tokenizer_adds_its_special_tokens_and_keeps_a_leading_space(server, connect):
    client = connect()
    assert client.generate("a").completions[0].text == " a"
    assert server.requests()[0].tokenized.input_ids == [1, 5]
    assert client.tokenizer().special_token_ids == {0, 1, 2}
    assert len(server.requests("GetTokenizer")) == 1


def test_threads_share_one_download(server):
    with SchedulerClient(server.address) as client, ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(client.generate, "a" * 8))) == 8
    assert len(server.requests("GetTokenizer")) == 1


def test_tasks_share_one_download(server):
    client = AsyncSchedulerClient(server.address)  # Before there is a loop.

    async def main():
        async with client:
            return await asyncio.gather(*map(client.generate, "a" * 8))

    assert len(asyncio.run(main())) == 8
    assert len(server.requests("GetTokenizer")) == 1


@pytest.mark.parametrize(
    "script",
    [
        [status(StatusCode.UNIMPLEMENTED)],
        [status(StatusCode.INTERNAL)],
        tokenizer_pieces(zipped({"vocab.json": "{}"})),
    ],
)
def test_tokenizer_path_is_the_last_resort(server, connect, gpt2_folder, script):
    server.scripts["GetTokenizer"] = script
    server.scripts["GetModelInfo"] = [pb.GetModelInfoResponse(tokenizer_path=str(gpt2_folder))]
    assert connect().tokenizer().encode("Hello world") == HELLO_WORLD


def test_no_tokenizer_anywhere_says_what_to_do(server, connect):
    server.scripts["GetTokenizer"] = [status(StatusCode.FAILED_PRECONDITION, "none here")]
    server.scripts["GetModelInfo"] = [pb.GetModelInfoResponse(model_path="m")]
    with pytest.raises(TokenizerError, match=r"none here.*tokenizer_path is empty.*tokenizer="):
        connect().generate([1], decode=True)
    assert not server.requests()


def test_an_outage_is_not_remembered(server, connect):
    client = connect()
    server.scripts["GetTokenizer"] = [status(StatusCode.UNAVAILABLE)]
    with pytest.raises(ServerError, match="UNAVAILABLE"):
        client.generate("a")
    server.scripts["GetTokenizer"] = tokenizer_pieces(ARCHIVE)
    assert client.generate("a").completions[0].text == " a"


def test_a_damaged_archive_is_refused(server, connect):
    server.scripts["GetTokenizer"] = tokenizer_pieces(ARCHIVE, sha256="0" * 64)
    with pytest.raises(ProtocolError, match="SHA-256"):
        connect().tokenizer()


def test_another_librarys_tokenizer_is_refused(connect):
    with pytest.raises(TypeError, match="tokenizer must be"):
        connect(tokenizer=object())
