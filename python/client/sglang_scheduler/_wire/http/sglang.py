"""The calls of SGLang's HTTP API."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar
from urllib.parse import urlencode

from grpc import StatusCode

from sglang_scheduler import _checks, info
from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire import sglang_engine
from sglang_scheduler._wire.codec import Codec, ServerTraits, TokenText
from sglang_scheduler._wire.http import calls, reports
from sglang_scheduler._wire.http.failures import was_answered
from sglang_scheduler._wire.http.frames import GENERATE, JsonReader
from sglang_scheduler._wire.http.generate_body import generate_body
from sglang_scheduler._wire.http.values import field, number, numbers, typed
from sglang_scheduler._wire.native.reader import servers_text_will_do
from sglang_scheduler._wire.native.reports import adapter_name
from sglang_scheduler._wire.rpc import Query, Rpc, Series, StreamRpc
from sglang_scheduler.errors import ServerError
from sglang_scheduler.types import Prompt

_T = TypeVar("_T")
_check_wait = _checks.number(0, _checks.FLOAT32_MAX, "finite and at least 0")


class HttpCodec(Codec):
    """Speaks to SGLang's Python server, by the routes that are its own and not OpenAI's."""

    def check(self, request: Request) -> None:
        super().check(request)
        sglang_engine.check(self.dialect, request)
        if request.input_embeds is not None and isinstance(request.prompt, str):
            raise self.lacks("input_embeds after a text prompt: give an id for each vector")
        if request.n > 1 and "bootstrap_room" in (request.request_fields or ()):
            raise self.lacks("n above 1 with a bootstrap_room: each sample is a call of its own")
        if request.routed_experts and "bootstrap_room" in (request.request_fields or ()):
            raise self.lacks("routed_experts with a bootstrap_room: a half's rows have no shape")

    def options_in_doubt(self, request: Request) -> Iterator[str]:
        yield from sglang_engine.options_that_depend_on_flags(request)
        yield from filter(request.uses, ("priority", "images", "routed_experts"))

    def traits(self, server: info.ServerInfo) -> ServerTraits:
        args = server.server_args
        lacks = sglang_engine.lacking(args)
        if not args.get("enable_priority_scheduling", True):
            lacks["priority"] = "it was started without --enable-priority-scheduling"
        if not args.get("has_image_understanding", True):
            lacks["images"] = "its model reads none, and would pass over them"
        if not args.get("enable_return_routed_experts", True):
            lacks["routed_experts"] = "it was started without --enable-return-routed-experts"
        has_tokenizer = not args.get("skip_tokenizer_init")
        return ServerTraits(
            matches_stops=has_tokenizer,
            reads_text=has_tokenizer,
            takes_tag_formats=args.get("grammar_backend") in (None, "xgrammar"),
            lacks=lacks,
        )

    def sends_text(self, request: Request) -> bool:
        return servers_text_will_do(request)

    def generate(
        self, request: Request, prompt: Prompt, token_text: TokenText
    ) -> StreamRpc[Update]:
        reads_text = request.decode and self.sends_text(request)
        payload = calls.encode(generate_body(request, prompt, reads_text=reads_text))
        reader = JsonReader(self.dialect, request, prompt, token_text, reads_text=reads_text)
        explain = partial(calls.explain, GENERATE)
        return StreamRpc(f"POST {GENERATE}", payload, reader.read, explain, request.request_id)

    def second_try(self, request: Request, refusal: ServerError) -> Request | None:
        """Two seconds after a stream ends, SGLang aborts whatever then has its id."""
        if request.turn and request.stream:  # A turn is continued by its id, so it must keep that.
            return None
        if (amended := sglang_engine.without_limit(request, refusal)) and request.stream:
            return dataclasses.replace(amended, request_id=f"{request.request_id}-again")
        return amended

    def embed(self, prompt: Prompt, segments: Sequence[int] = ()) -> Rpc[list[float]]:
        body = {"text": prompt} if isinstance(prompt, str) else {"input_ids": list(prompt)}
        return calls.post("/encode", body, _vector)

    def score_pair(self, query: str, document: str) -> Rpc[list[float]]:
        body = {"text": [[query, document]], "is_cross_encoder_request": True}
        return calls.post("/encode", body, lambda replies: _vector(*replies))

    def abort(self, request_id: str) -> Rpc[bool]:
        return calls.plain("POST", "/abort_request", calls.encode({"rid": request_id}), _true)

    def health(self) -> Rpc[info.Health]:
        def on_error(error: ServerError) -> info.Health:
            if error.code is StatusCode.UNAVAILABLE and was_answered(error):
                return info.Health(healthy=False, message=error.message)
            return rpc.on_error(error)

        rpc = calls.plain("GET", "/health", b"", lambda _: info.Health(healthy=True, message=""))
        return dataclasses.replace(rpc, on_error=on_error)

    def model_info(self) -> Query[info.ModelInfo]:
        return Series([*_both_reports(), calls.get("/v1/models", reports.cards)], reports.model)

    def server_info(self) -> Query[info.ServerInfo]:
        return Series(_both_reports(), reports.server)

    def loads(self, dp_rank: int | None, include: Sequence[str]) -> Rpc[list[info.Load]]:
        query: dict[str, object] = {}
        if sections := _checks.listed("include", include):
            query["include"] = ",".join(_checks.check_text("include", each) for each in sections)
        if dp_rank is not None:
            query["dp_rank"] = _checks.integer(0)("dp_rank", dp_rank)
        path = f"/v1/loads?{urlencode(query)}".removesuffix("?")
        return calls.get(path, lambda reply: list(map(reports.load, reply["loads"])))

    def flush_cache(self, wait_s: float, timeout_s: float | None) -> Rpc[bool]:
        def on_error(error: ServerError) -> bool:
            return False if error.code is StatusCode.INVALID_ARGUMENT else rpc.on_error(error)

        query = urlencode({"timeout": _check_wait("wait_s", wait_s)})
        rpc = calls.plain("POST", f"/flush_cache?{query}", b"", _true)
        return dataclasses.replace(rpc, on_error=on_error)

    def start_profile(self, options: info.ProfileOptions) -> Rpc[str]:
        body: dict[str, Any] = {name: each for name, each in options.items() if each is not None}
        if unknown := body.keys() - info.ProfileOptions.__annotations__:
            raise TypeError(f"unknown keyword {min(unknown)!r}")
        if "activities" in body:
            body["activities"] = _checks.listed("activities", body["activities"])
        return _order(calls.plain("POST", "/start_profile", calls.encode(body), _words))

    def stop_profile(self) -> Rpc[str]:
        return _order(calls.plain("POST", "/stop_profile", b"", _words))

    def load_lora(self, lora_id: str, path: str, name: str | None, pinned: bool) -> Rpc[list[str]]:
        body = {
            "lora_name": adapter_name(self.dialect, lora_id, name),
            "lora_path": os.fsdecode(path),
            "pinned": _checks.flag("pinned", pinned),
        }
        return _order(calls.post("/load_lora_adapter", body, _adapter_names))

    def unload_lora(self, lora_id: str, name: str | None) -> Rpc[list[str]]:
        body = {"lora_name": adapter_name(self.dialect, lora_id, name)}
        return _order(calls.post("/unload_lora_adapter", body, _adapter_names))

    def list_loras(self) -> Rpc[list[info.LoraAdapter]]:
        return calls.get("/v1/models", reports.adapters)

    def open_session(self, session_id: str, idle_timeout_s: float | None) -> Rpc[None]:
        body = sglang_engine.opening(session_id, idle_timeout_s)
        return dataclasses.replace(calls.post("/open_session", body, _nothing), retries=False)

    def close_session(self, session_id: str) -> Rpc[None]:
        return calls.post("/close_session", {"session_id": session_id}, _nothing)


def _both_reports() -> list[Rpc[Any]]:
    return [calls.get(path, partial(typed, kind=dict)) for path in ("/model_info", "/server_info")]


def _order(rpc: Rpc[_T]) -> Rpc[_T]:
    """Over gRPC, a server that declines answers without success, and that has its own status."""

    def on_error(error: ServerError) -> NoReturn:
        if error.code is StatusCode.INVALID_ARGUMENT:
            raise ServerError(StatusCode.FAILED_PRECONDITION, error.message)
        raise calls.explain(rpc.path.partition(" ")[2], error)

    return dataclasses.replace(rpc, on_error=on_error)


def _nothing(_: object) -> None:
    return None


def _true(_: bytes) -> bool:
    return True


def _words(reply: bytes) -> str:
    return reply.decode(errors="replace").strip()


def _vector(reply: dict[str, Any]) -> list[float]:
    """A cross-encoder's one score comes bare."""
    values = reply["embedding"]
    if not (vector := numbers(values) if isinstance(values, list) else [number(values)]):
        raise ValueError("the embedding is empty")
    return vector


def _adapter_names(reply: dict[str, Any]) -> list[str]:
    if not field(reply, "success", False):
        raise ServerError(StatusCode.FAILED_PRECONDITION, field(reply, "error_message", ""))
    return sorted(field(reply, "loaded_adapters", dict[str, Any]()))
