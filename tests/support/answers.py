"""Generate calls as plain values. Uses our own stubs, since GPU machines may lack upstream's."""

import uuid
from dataclasses import dataclass

import grpc

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as rpc
from tests.support.servers import engine_held, eventually, have_reached_engine

_TIMEOUT_S = 280  # Ends a hung call even without pytest-timeout.


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    ids: list[int]
    logprobs: list[float]
    prompt_logprobs: list[float]  # Of the prompt's last tokens; the valueless entry is left out.
    top: list[dict[int, float]]  # A row for each prompt logprob, then for each output token.
    requested: list[list[tuple[int, float]]]
    cached_tokens: int
    finish_reason: str


def request(prompt, max_new_tokens, *, seed=0, **fields):
    """Greedy, with logprobs and past EOS, unless `fields` of either message say otherwise."""
    fields = {"ignore_eos": True, "return_logprob": True, "logprob_start_len": -1, **fields}
    fields |= {"max_new_tokens": max_new_tokens, "custom_params": {"sampling_seed": seed}}
    fields["logit_bias"] = {str(id_): bias for id_, bias in fields.get("logit_bias", {}).items()}
    sampling = pb.SamplingParams.DESCRIPTOR.fields_by_name
    return pb.GenerateRequest(
        request_id=uuid.uuid4().hex,
        tokenized={"input_ids": prompt},
        sampling_params={name: value for name, value in fields.items() if name in sampling},
        **{name: value for name, value in fields.items() if name not in sampling},
    )


def ask_together(server, requests):
    """The answers of requests that all start in the same step, each request's in index order."""
    with grpc.insecure_channel(server.address) as channel:
        stub = rpc.SglangSchedulerStub(channel)
        eventually(lambda: server.worker.engine.open_requests == 0)
        calls = []
        with engine_held(server):
            for each in requests:  # One at a time, so that their order is fixed too.
                calls.append(stub.Generate(each, timeout=_TIMEOUT_S))
                if len(requests) > 1:
                    eventually(lambda: have_reached_engine(server, len(calls)) or calls[-1].done())
        return [
            _answer(each, response.complete)
            for each, call in zip(requests, calls, strict=True)
            for response in call
        ]


def ask(server, prompt, max_new_tokens, **fields):
    (answer,) = ask_together(server, [request(prompt, max_new_tokens, **fields)])
    return answer


def _answer(asked, complete):
    inputs, outputs = complete.input_logprobs, complete.output_logprobs

    def pairs(row):
        return list(zip(row.token_ids, row.values, strict=True))

    return Answer(
        prompt=list(asked.tokenized.input_ids),
        ids=list(complete.output_ids),
        logprobs=list(outputs.token_logprobs),
        prompt_logprobs=[entry.value for entry in inputs.token_logprobs[1:]],
        top=[dict(pairs(row)) for row in (*inputs.top_logprobs[1:], *outputs.top_logprobs)],
        requested=[pairs(row) for row in outputs.token_ids_logprobs],
        cached_tokens=complete.cached_tokens,
        finish_reason=complete.finish_reason,
    )
