"""The tamperings that take more than a line."""

import threading

from grpc import StatusCode

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.client.conformance.proxy import Refusal, on


def cumulative_chunks(replies):
    sent = []
    for reply in replies:
        if reply.HasField("chunk"):
            sent += reply.chunk.token_ids
            reply.chunk.token_ids[:] = sent
    return replies


def ends_with_the_first_sample(replies):
    for reply in replies:
        if reply.HasField("complete"):
            reply.complete.finish_reason = "length"
    return replies


def copies_the_first_sample(replies):
    return [replies[0]] * len(replies)


def echoes_the_prompt(call):
    for reply in call.forward():
        reply.complete.output_ids[:0] = call.request.tokenized.input_ids[-2:]
        yield reply


def scores_in_every_chunk(replies):
    for reply in replies[1:-1]:
        reply.chunk.input_logprobs.CopyFrom(replies[0].chunk.input_logprobs)
    return replies


def loses_the_last_of_the_best(row):
    row.values[-1] -= 3


def trips_a_breaker(call):
    if call.memory.get("refusals", 0) >= 5:
        raise Refusal(StatusCode.UNAVAILABLE, "the circuit is open")
    try:
        yield from call.forward()
    except Refusal:
        call.memory["refusals"] = call.memory.get("refusals", 0) + 1
        raise


def serves_anything(call):
    try:
        yield from call.forward()
    except Refusal:
        if call.method == "Embed":
            yield pb.EmbedResponse(embedding=[1], embedding_dim=1)
        else:
            yield pb.GenerateResponse(complete={"output_ids": [1], "finish_reason": "length"})


def reads_stops_in_the_prompt(request):
    request.sampling_params.stop[:] = [each[2:] for each in request.sampling_params.stop]


def aborts_by_prefix(call):
    """Each stream waits for the Abort after its first message, so that it cannot outrun it."""
    came = call.memory.setdefault("came", threading.Event())
    if call.method == "Abort":
        call.memory["prefix"] = call.request.request_id
        came.set()
    for reply in call.forward():
        yield reply
        if call.method == "Generate":
            came.wait(30)
            if call.request.request_id.startswith(call.memory["prefix"]):
                yield pb.GenerateResponse(complete={"finish_reason": "abort"})
                return


def never_frees_work(call):
    if call.method == "Generate":
        call.memory["running"] = 3
    for reply in call.forward():
        if call.method == "GetLoads":
            reply.loads[0].num_running_reqs += call.memory.get("running", 0)
        yield reply


def flushes_while_busy(call):
    if call.method == "FlushCache":
        for reply in call.forward():
            reply.success = True
            yield reply
    else:
        yield from never_frees_work(call)


def embeds_only(part):
    def tampering(call):
        call.request.tokenized.input_ids[:] = call.request.tokenized.input_ids[part]
        return call.forward()

    return on("Embed", tampering)
