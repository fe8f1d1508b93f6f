"""A scripted scheduler on a loopback socket, and the messages to script it with."""

import hashlib
import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc

from sglang_scheduler.proto.sglang import common_pb2
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

WAIT_S = 30  # Only a broken test ever waits this long.

# GPT-2's ids.
HELLO_WORLD = [15496, 995]
RGB = [445, 4077, 4171, 12768]  # "red", " green", " blue", " gray"
A, B, EOS = 64, 65, 50256
DELTA = [138, 242]  # The two bytes of "Δ".


def logprob_of(token_id):
    """A value that float32 holds exactly, and that tells which token it belongs to."""
    return -token_id / 1024


def row(entries):
    return pb.TopLogProbs(token_ids=entries.keys(), values=entries.values())


def output_logprobs(ids, **rows):
    return pb.OutputLogProbs(token_ids=ids, token_logprobs=map(logprob_of, ids), **rows)


def input_logprobs(ids, top=()):
    values = [{}] + [{"value": logprob_of(token_id)} for token_id in ids[1:]]
    return pb.InputLogProbs(token_ids=ids, token_logprobs=values, top_logprobs=map(row, top))


def chunk(ids, **fields):
    defaults = {"prompt_tokens": 2, "output_logprobs": output_logprobs(ids)}
    return pb.GenerateResponse(chunk={"token_ids": ids, **defaults, **fields})


def complete(ids, reason="length", **fields):
    defaults = {
        "prompt_tokens": 2,
        "completion_tokens": len(ids),
        "output_logprobs": output_logprobs(ids),
    }
    return pb.GenerateResponse(
        complete={"output_ids": ids, "finish_reason": reason, **defaults, **fields}
    )


def sample(ids, reason="length", *, step=1, **fields):
    """The messages of one streamed sample, as sglang-ref-server sends them."""
    chunks = [chunk(ids[start : start + step]) for start in range(0, len(ids), step)]
    return [*chunks, complete(ids, reason, **fields)]


def status(code, message=""):
    return lambda context: context.abort(code, message)


def zipped(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as bundle:
        for name, content in files.items():
            bundle.writestr(name, content)
    return archive.getvalue()


def tokenizer_pieces(archive, sha256=None):
    return [
        common_pb2.GetTokenizerChunk(data=archive[:100]),
        common_pb2.GetTokenizerChunk(
            data=archive[100:], sha256=sha256 or hashlib.sha256(archive).hexdigest()
        ),
    ]


class FakeScheduler(grpc.GenericRpcHandler):
    """Plays `scripts[method]`: messages or raw bytes to send, and functions of the context.

    A method without a script is UNIMPLEMENTED.
    """

    def __init__(self):
        self.scripts = {}
        self.calls = []
        self.hanging = threading.Event()
        self.ended = threading.Event()
        self._server = grpc.server(ThreadPoolExecutor(16), handlers=[self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def play(self, *steps):
        self.scripts["Generate"] = steps

    def hang(self, context):
        """A step that lasts until the client gives up the call, which sets `ended`."""
        self.hanging.set()
        self.ended.wait(2 * WAIT_S)

    def offer(self, *extensions):
        info = pb.GetServerInfoResponse()
        info.scheduler_info["extensions"] = list(extensions)
        self.scripts["GetServerInfo"] = [info]

    def requests(self, method="Generate"):
        return [request for name, request in self.calls if name == method]

    def stop(self):
        self._server.stop(None).wait()

    def service(self, handler_call_details):
        service, _, name = handler_call_details.method.rpartition("/")
        if service != "/sglang.grpc.scheduler.SglangScheduler" or name not in self.scripts:
            return None
        request_type = getattr(pb, f"{name}Request", None) or getattr(common_pb2, f"{name}Request")

        def play(request, context):
            self.calls.append((name, request))
            if self.hang in self.scripts[name] and not context.add_callback(self.ended.set):
                self.ended.set()
            for step in self.scripts[name]:
                if callable(step):
                    step(context)
                else:
                    yield step if isinstance(step, bytes) else step.SerializeToString()

        if name in ("Generate", "GetTokenizer"):
            return grpc.unary_stream_rpc_method_handler(play, request_type.FromString)
        return grpc.unary_unary_rpc_method_handler(
            lambda request, context: next(play(request, context), b""), request_type.FromString
        )
