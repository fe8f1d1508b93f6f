"""The same requests and the same accidents, through `/generate`."""

import asyncio
import json
from array import array
from typing import Any

import aiohttp

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from .replies import HANG_S, Code, Reply

_CODES = {400: Code.INVALID_ARGUMENT, 503: Code.RESOURCE_EXHAUSTED}
_SAMPLING = ("temperature", "frequency_penalty", "n", "max_new_tokens")


class HttpCalls:
    """Calls one server, and reports each reply in gRPC's terms. It belongs to the event loop."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def call(self, request: pb.GenerateRequest, fate: str, soon_s: float) -> Reply:
        reply = Reply()
        reading = asyncio.create_task(self._read(request, reply, 0.05 * (fate == "slow reader")))
        if fate == "abort":
            await asyncio.wait([reading], timeout=soon_s)
            async with self._session.post("/abort_request", json={"rid": request.request_id}):
                pass
        # HTTP has one way to give up, which is to close the connection.
        gives_up = fate in ("cancel", "disconnect", "deadline")
        await asyncio.wait([reading], timeout=soon_s if gives_up else HANG_S)
        if reading.cancel():
            return Reply(Code.CANCELLED if gives_up else Code.DEADLINE_EXCEEDED)
        if error := reading.exception():
            return Reply(Code.UNKNOWN, repr(error))
        return reply

    async def _read(self, request: pb.GenerateRequest, reply: Reply, pause_s: float) -> None:
        reply.code = Code.OK
        async with self._session.post("/generate", json=_body(request)) as response:
            if response.content_type == "application/json":
                whole = await response.json()
                for index, frame in enumerate(whole if isinstance(whole, list) else [whole]):
                    _note(reply, {"index": index, "code": response.status, **frame})
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    _note(reply, json.loads(line.removeprefix(b"data: ")))
                    await asyncio.sleep(pause_s)


def _body(request: pb.GenerateRequest) -> dict[str, Any]:
    params = request.sampling_params
    sampling = {name: getattr(params, name) for name in _SAMPLING} | {
        "top_k": params.top_k or -1,
        "regex": params.regex or None,
        "sampling_seed": int(params.custom_params["sampling_seed"]),
    }
    return {
        "rid": request.request_id,
        "input_ids": list(request.tokenized.input_ids),
        "sampling_params": sampling,
        "lora_path": request.lora_id or None,
        "return_logprob": True,
        "stream": request.stream,
    }


def _note(reply: Reply, frame: dict[str, Any]) -> None:
    if "meta_info" not in frame:
        error = frame.get("error", frame)
        reply.code = _CODES.get(error.get("code") or frame["code"], Code.UNKNOWN)
        reply.details = error["message"]
        return
    index, meta, ids = frame.get("index", 0), frame["meta_info"], frame["output_ids"]
    before = reply.streamed[index]
    if ids[: len(before)] == before:  # A frame repeats all of the output so far.
        reply.streamed[index] = ids
    if finish := meta["finish_reason"]:
        logprobs = array("f", (entry[0] for entry in meta.get("output_token_logprobs", ())))
        reply.samples[index] = list(zip(ids, logprobs, strict=True))
        reply.endings.append((index, finish["type"]))
        versions = (span["version"] for span in meta["weight_versions"])
        reply.versions = list(dict.fromkeys((*reply.versions, *versions)))
