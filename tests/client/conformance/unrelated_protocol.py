"""A made-up protocol that shares nothing with the real ones: a server of it, and its adapter.

Its frames repeat the sample from the start, the last frame also ends the sample, and an error comes
inside a stream whose status is OK. It has one sample for each call, and three RPCs.
"""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.wrappers_pb2 import StringValue

from sglang_scheduler._conformance.adapters.dialect import Dialect
from sglang_scheduler._conformance.adapters.interface import Adapter
from sglang_scheduler._conformance.calls import Rpc
from sglang_scheduler._conformance.replies import Logprobs, ModelInfo, Reply, TopRow
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as rpc

SERVICE = "made.up.Writer"


def packed(value):
    return StringValue(value=json.dumps(value))


def unpacked(message):
    return json.loads(message.value)


def _write(stub, job, context):
    call = stub.Generate(
        pb.GenerateRequest(
            request_id=job["job"],
            tokenized={"input_ids": job["seen"]},
            sampling_params={"max_new_tokens": job["budget"], **job["knobs"]},
            return_logprob=job["rivals"] is not None,
            logprob_start_len=-1,
            top_logprobs_num=job["rivals"],
            stream=True,
        )
    )
    context.add_callback(call.cancel)
    frame = {"said": [], "odds": [], "rivals": [], "why": None}
    try:
        for message in call:
            body = getattr(message, message.WhichOneof("response"))
            frame |= {"read": body.prompt_tokens, "reused": body.cached_tokens}
            if message.HasField("complete"):
                stop = body.WhichOneof("matched_stop")
                yield frame | {"why": [body.finish_reason, stop and getattr(body, stop)]}
                return
            if job["live"] and frame["said"]:
                yield frame
            logprobs = body.output_logprobs
            frame["said"] += body.token_ids
            frame["odds"] += logprobs.token_logprobs
            frame["rivals"] += [[[*r.token_ids], [*r.values]] for r in logprobs.top_logprobs]
    except grpc.RpcError as error:
        yield {"trouble": error.details()}


def _describe(stub, _, context):
    model = stub.GetModelInfo(pb.GetModelInfoRequest())
    yield {
        "title": model.model_path,
        "room": model.max_req_input_len,
        "window": model.max_context_length,
    }


def _halt(stub, job, context):
    yield stub.Abort(pb.AbortRequest(request_id=job)).success


@contextlib.contextmanager
def serve_unrelated(address):
    """Serves the protocol in front of the real server at `address`."""

    def handler(answer):
        return grpc.unary_stream_rpc_method_handler(
            lambda request, context: map(packed, answer(stub, unpacked(request), context)),
            StringValue.FromString,
            StringValue.SerializeToString,
        )

    methods = {"Write": handler(_write), "Describe": handler(_describe), "Halt": handler(_halt)}
    with grpc.insecure_channel(address) as channel, ThreadPoolExecutor(8) as threads:
        stub = rpc.SglangSchedulerStub(channel)
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE, methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def _reply(kind, frame, start):
    reason, matched = frame["why"] if kind == "complete" else ("", None)
    ids, values = frame["said"][start:], frame["odds"][start:]
    rows = [TopRow(*row) for row in frame["rivals"][start:]]
    return Reply(
        kind=kind,
        ids=ids,
        logprobs=Logprobs(ids=ids if values else [], values=values, top_rows=rows),
        prompt_tokens=frame["read"],
        completion_tokens=len(frame["said"]),
        cached_tokens=frame["reused"],
        finish_reason=reason,
        matched=matched,
    )


class UnrelatedAdapter(Adapter):
    dialect = Dialect(
        name="made-up",
        services=(SERVICE,),
        lacks=frozenset(
            {"n", "seed", "scoring", "token_ids_logprob", "padding"}
            | {"echoed_request_id", "eos_token_ids"}
        ),
        field_names={"eos_token_ids": "enders"},
        validates_requests=True,
        reserved_tokens=5,
        refuses_zero_tokens=False,
        has_raw_logprobs=False,
        rows_open_with_chosen_token=False,
        names_matched_eos=True,
        ignore_eos_disables_stop_tokens=True,
        chunks_count_running_total=True,
    )

    def probe(self):
        return self._start_unary(SERVICE, "Describe", packed(None), StringValue)

    def model_info(self):
        model = unpacked(self.probe().result())
        return ModelInfo(
            name=model["title"],
            generates=True,
            input_limit=model["room"],
            context_length=model["window"],
        )

    def abort(self, request_id):
        call = self._start_unary(SERVICE, "Halt", packed(request_id), StringValue)
        return unpacked(call.result())

    def generate(self, request, timeout_s=None):
        def translate(messages):
            replies, start = [], 0
            for frame in map(unpacked, messages):
                if request.stream:
                    replies.append(_reply("chunk", frame, start))
                    start = len(frame["said"])
                if frame["why"]:
                    replies.append(_reply("complete", frame, 0))
            return replies

        def error_in(message):
            return unpacked(message).get("trouble")

        bias = {str(token): value for token, value in request.bias.items()}
        job = {
            "job": request.request_id,
            "seen": list(request.prompt),
            "budget": request.tokens,
            "knobs": {"ignore_eos": True, "logit_bias": bias, **request.sampling},
            "rivals": request.top,
            "live": request.stream,
        }
        write = Rpc(SERVICE, "Write", packed(job), StringValue, translate, error_in=error_in)
        return self._channel.start(write, timeout_s)
