"""What is common to the protocols of the smg gateway's family, whose replies share one schema."""

import abc
import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from grpc import StatusCode

from sglang_scheduler._conformance.adapters.interface import Adapter
from sglang_scheduler._conformance.calls import Call, Rpc, only_message
from sglang_scheduler._conformance.replies import (
    Answer,
    Embedding,
    Load,
    Logprobs,
    ModelInfo,
    Reply,
    Scores,
    ServerInfo,
    TokenizerBundle,
    TopRow,
)
from sglang_scheduler._conformance.requests import Request, new_id
from sglang_scheduler._conformance.verdicts import Skipped
from sglang_scheduler.proto.sglang import common_pb2

FIELD_NAMES = {
    "prompt": "tokenized",
    "input_limit": "max_req_input_len",
    "context_length": "max_context_length",
    "kind": "server_type",
    "uptime_s": "uptime_seconds",
    "settings": "server_args",
    "total_requests": "num_total_reqs",
    "ids": "output_ids",
    "dimensions": "embedding_dim",
}
_JSON_FIELDS = ("preferred_sampling_params", "default_sampling_params_json", "id2label_json")


class SmgAdapter(Adapter):
    """Reads the family's replies. A subclass spells the options of a request, and Abort."""

    stubs: ClassVar[str]
    """The module of the protocol's messages, under `sglang_scheduler.proto`."""

    @functools.cached_property
    def _pb(self) -> Any:
        return importlib.import_module(f"sglang_scheduler.proto.{self.stubs}")

    @property
    def _service(self) -> str:
        return self.dialect.services[0]

    @abc.abstractmethod
    def _option_fields(self, request: Request, params: dict[str, Any]) -> dict[str, Any]:
        """Make the fields of GenerateRequest that differ within the family.

        `params` is what the family agrees on for SamplingParams, under the checker's names.
        """

    def _accepts_temperature_zero(self, request: Request) -> bool:
        return True

    def probe(self) -> Call[Any]:
        return self._start_unary(self._service, "GetModelInfo", Empty(), Empty)

    def generate(self, request: Request, timeout_s: float | None = None) -> Call[list[Reply]]:
        message, reply = self._generate_request(request), self._pb.GenerateResponse
        rpc = Rpc(self._service, "Generate", message, reply, _replies, error_in=error_in)
        return self._channel.start(rpc, timeout_s)

    def _generate_request(self, request: Request) -> Any:
        params: dict[str, Any] = {"n": request.n, "ignore_eos": True, "skip_special_tokens": True}
        params |= {"temperature": 0, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
        if "temperature" not in request.sampling and not self._accepts_temperature_zero(request):
            params |= {"temperature": 1, "top_k": 1}
        prompt = {"input_ids": request.prompt, "original_text": "x" * request.padding_bytes}
        options = self._option_fields(request, {**params, **request.sampling})
        return self._pb.GenerateRequest(
            request_id=request.request_id,
            tokenized=None if request.omits_prompt else prompt,
            **options,
        )

    def embed(self, ids: Sequence[int]) -> Call[list[Embedding]]:
        message = self._pb.EmbedRequest(request_id=new_id(), tokenized={"input_ids": ids})
        rpc = Rpc(
            self._service, "Embed", message, self._pb.EmbedResponse, _embeddings, error_in=error_in
        )
        return self._channel.start(rpc)

    def health(self) -> Answer:
        reply = self._unary("HealthCheck", self._health_request())
        return Answer(reply.healthy, reply.message)

    def _health_request(self) -> Message:
        return Empty()

    def model_info(self) -> ModelInfo:
        reply = self._unary("GetModelInfo", Empty())
        return ModelInfo(
            name=reply.served_model_name or reply.model_path,
            generates=reply.is_generation,
            input_limit=reply.max_req_input_len,
            context_length=reply.max_context_length,
            vocab_size=reply.vocab_size,
            eos_token_ids=list(reply.eos_token_ids),
            json_fields={name: getattr(reply, name, "") for name in _JSON_FIELDS},
        )

    def server_info(self) -> ServerInfo:
        reply = self._unary("GetServerInfo", Empty())
        settings = reply.server_args.fields if hasattr(reply, "server_args") else {}
        return ServerInfo(
            kind=reply.server_type,
            uptime_s=reply.uptime_seconds,
            active_requests=reply.active_requests,
            settings={name: v.string_value for name, v in settings.items() if v.string_value},
        )

    def loads(self) -> list[Load]:
        return [
            Load(
                running=each.num_running_reqs,
                waiting=each.num_waiting_reqs,
                total_requests=each.num_total_reqs,
                token_usage=each.token_usage,
            )
            for each in self._unary("GetLoads", Empty()).loads
        ]

    def flush_cache(self) -> Answer:
        call = self._start_unary(
            self._service, "FlushCache", Empty(), common_pb2.FlushCacheResponse
        )
        reply = call.result()
        return Answer(reply.success, reply.message)

    def tokenizer_bundle(self) -> TokenizerBundle:
        rpc = Rpc(self._service, "GetTokenizer", Empty(), common_pb2.GetTokenizerChunk, _bundle)
        call = self._channel.start(rpc).drain()
        if call.code is StatusCode.FAILED_PRECONDITION:
            raise Skipped("the server has no tokenizer files")
        return call.result()

    def _unary(self, method: str, request: Message) -> Any:
        """Make a unary call, or skip the check if this revision's schema does not have it."""
        reply_type = getattr(self._pb, f"{method}Response", None)
        if reply_type is None:
            raise self.dialect.lacking(method)
        return self._start_unary(self._service, method, request, reply_type).result()


def error_in(message: Any) -> str | None:
    has_error = hasattr(message, "error") and message.HasField("error")
    return str(message.error.message) if has_error else None


def _replies(messages: list[Any]) -> list[Reply]:
    return [_reply(message) for message in messages]


def _reply(message: Any) -> Reply:
    kind = message.WhichOneof("response")
    is_complete = kind == "complete"
    body = message.complete if is_complete else message.chunk
    matched = body.WhichOneof("matched_stop") if is_complete else None
    output, prompt = body.output_logprobs, body.input_logprobs
    return Reply(
        kind=kind,
        request_id=getattr(message, "request_id", ""),
        index=body.index,
        ids=list(body.output_ids if is_complete else body.token_ids),
        logprobs=Logprobs(
            ids=list(output.token_ids),
            values=list(output.token_logprobs),
            top_rows=_rows(output.top_logprobs),
            named_rows=_rows(getattr(output, "token_ids_logprobs", ())),
        ),
        scores=Scores(
            ids=list(prompt.token_ids),
            values=[e.value if e.HasField("value") else None for e in prompt.token_logprobs],
            top_rows=_rows(prompt.top_logprobs),
        ),
        prompt_tokens=body.prompt_tokens,
        completion_tokens=body.completion_tokens,
        cached_tokens=body.cached_tokens,
        finish_reason=body.finish_reason if is_complete else "",
        matched=getattr(body, matched) if matched else None,
    )


def _rows(rows: Iterable[Any]) -> list[TopRow]:
    return [TopRow(list(row.token_ids), list(row.values)) for row in rows]


def _embeddings(messages: list[Any]) -> list[Embedding]:
    """Newer revisions put the vector in the message itself, and older ones in its `complete`."""
    message = only_message("Embed", messages)
    return [
        Embedding(
            values=list(layout.embedding),
            dimensions=layout.embedding_dim,
            prompt_tokens=layout.prompt_tokens,
        )
        for layout in (message, getattr(message, "complete", None))
        if layout is not None and hasattr(layout, "embedding")
    ]


def _bundle(pieces: list[Any]) -> TokenizerBundle:
    data = b"".join(piece.data for piece in pieces)
    return TokenizerBundle(data, pieces[-1].sha256 if pieces else None)
