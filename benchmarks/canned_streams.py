"""For each service, a stream of one token to a message, and the least that a reader must do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as smg
from sglang_scheduler.proto.sglang.sglang_scheduler_pb2_grpc import SglangSchedulerStub
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as api
from sglang_scheduler.proto.sglang_api_v1.sglang_api_v1_pb2_grpc import SglangServiceStub
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as vllm
from sglang_scheduler.proto.vllm_native.vllm_native_pb2_grpc import InferenceStub

VOCAB_SIZE = 1000
PROMPT = [1, 2, 3]


@dataclass(frozen=True)
class Canned:
    protocol: str
    path: str
    takes_text: bool
    asked: Callable[[bytes], tuple[int, bool]]
    """This reads the number of tokens from a request, and whether it wants logprobs."""
    messages: Callable[[int, bool], Iterator[Any]]
    call: Callable[[Any, int, bool], Any]
    """This starts the stream on a channel, with the raw stub."""
    collect: Callable[[Any, list, list | None], None]
    """This adds a message's new ids to the first list, and its logprobs to the second."""


def _smg_asked(data):
    request = smg.GenerateRequest.FromString(data)
    return request.sampling_params.max_new_tokens, request.return_logprob


def _smg_messages(count, logprobs):
    def fields(ids, so_far):
        scores = {"token_ids": ids, "token_logprobs": [-0.5] * len(ids)} if logprobs else None
        return {"prompt_tokens": 3, "completion_tokens": so_far, "output_logprobs": scores}

    ids = [at % VOCAB_SIZE for at in range(count)]
    for at, i in enumerate(ids, 1):
        yield smg.GenerateResponse(chunk={"token_ids": [i], **fields([i], at)})
    last = {"output_ids": ids, "finish_reason": "length", **fields(ids, count)}
    yield smg.GenerateResponse(complete=last)


def _smg_call(channel, count, logprobs):
    request = smg.GenerateRequest(
        tokenized={"input_ids": PROMPT},
        sampling_params={"max_new_tokens": count},
        return_logprob=logprobs,
        stream=True,
    )
    return SglangSchedulerStub(channel).Generate(request)


def _smg_collect(response, ids, values):
    if response.HasField("chunk"):
        ids.extend(response.chunk.token_ids)
        if values is not None:
            values.extend(response.chunk.output_logprobs.token_logprobs)


def _api_asked(data):
    request = api.GenerateRequest.FromString(data)
    return request.sampling_params.one.max_new_tokens, request.return_logprob.one


def _api_messages(count, logprobs, *, is_cumulative):
    item = api.GenerateStreamItem()
    for at in range(count):
        item = item if is_cumulative else api.GenerateStreamItem()
        meta, i = item.frame.meta_info, at % VOCAB_SIZE
        meta.id, meta.prompt_tokens, meta.completion_tokens = "0" * 32, 3, at + 1
        item.frame.text += f" word{i}"
        item.frame.output_ids.ids.append(i)
        if logprobs:
            meta.output_token_logprobs.entries.add(token_id=i, logprob=-0.5, text=f" word{i}")
        if at == count - 1:
            meta.finish_reason.length.length = count
        yield item


def _api_call(channel, count, logprobs):
    request = api.GenerateRequest(
        input_ids={"one": {"ids": PROMPT}},
        sampling_params={"one": {"max_new_tokens": count}},
        return_logprob={"one": logprobs},
        stream=True,
    )
    return SglangServiceStub(channel).Generate(request)


def _api_collect(item, ids, values, *, is_cumulative):
    frame, old = item.frame, len(ids) * is_cumulative
    ids.extend(frame.output_ids.ids[old:])
    if values is not None:
        values.extend([e.logprob for e in frame.meta_info.output_token_logprobs.entries[old:]])


def _api(*, is_cumulative):
    return Canned(
        "sglang-api-v1",
        "/sglang.api.v1.SglangService/Generate",
        True,
        _api_asked,
        partial(_api_messages, is_cumulative=is_cumulative),
        _api_call,
        partial(_api_collect, is_cumulative=is_cumulative),
    )


def _vllm_asked(data):
    request = vllm.GenerateRequest.FromString(data)
    return request.stopping.max_new_tokens, request.response.output_logprobs


def _vllm_messages(count, logprobs):
    yield vllm.GenerateResponse(prompt_info={"num_prompt_tokens": 3})
    for at in range(count):
        i = at % VOCAB_SIZE
        output = {"text": f" word{i}", "num_tokens": 1, "token_ids": [i]}
        if logprobs:
            output |= {"logprobs": [-0.5], "ranks": [1], "candidate_tokens": [{}]}
        if at == count - 1:
            output["finish_info"] = {"finish_reason": "LENGTH", "num_output_tokens": count}
        yield vllm.GenerateResponse(outputs=output)


def _vllm_call(channel, count, logprobs):
    request = vllm.GenerateRequest(
        token_ids={"ids": PROMPT},
        stopping={"max_new_tokens": count},
        response={"output_token_ids": True, "output_logprobs": logprobs},
    )
    return InferenceStub(channel).GenerateStream(request)


def _vllm_collect(response, ids, values):
    ids.extend(response.outputs.token_ids)
    if values is not None:
        values.extend(response.outputs.logprobs)


_SMG_PATH = "/sglang.grpc.scheduler.SglangScheduler/Generate"
_VLLM_PATH = "/vllm.Inference/GenerateStream"
STREAMS = {
    "sglang": Canned(
        "sglang", _SMG_PATH, False, _smg_asked, _smg_messages, _smg_call, _smg_collect
    ),
    "sglang-api-v1": _api(is_cumulative=True),
    "sglang-api-v1-incremental": _api(is_cumulative=False),
    "vllm-native": Canned(
        "vllm-native", _VLLM_PATH, True, _vllm_asked, _vllm_messages, _vllm_call, _vllm_collect
    ),
}
