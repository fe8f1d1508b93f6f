"""Generate, GenerateStream and Abort."""

import contextlib
from collections.abc import AsyncGenerator

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...front_end.ignored import IgnoredFields
from ...worker.context import Prompt
from ...worker.errors import CallError, ErrorKind
from ...worker.generation.framing import StreamFormat
from ...worker.generation.params import Decode, GenerateParams, Prefill
from ...worker.worker import Worker
from ..call_info import call_info
from ..caller import Caller
from ..service import Ports
from ..vllm_fields.transfer import TransferCodec
from .dialects import Dialect
from .lora import LoraRpcs
from .requests import decode, transfer_params
from .responses import Encoder
from .unserved import ignored_fields

_DELTAS = StreamFormat(ending="withheld")


class InferenceRpcs:
    def __init__(self, worker: Worker, ports: Ports, dialect: Dialect, lora: LoraRpcs) -> None:
        self._worker, self._deployment = worker, worker.deployment
        self._dialect, self._lora, self._ignored = dialect, lora, IgnoredFields()
        self._transfers = TransferCodec(
            worker.deployment.config, ports.bootstrap, self._ignored.note
        )

    async def generate(self, message: pb.GenerateRequest, caller: Caller) -> pb.GenerateResponse:
        responses = [each async for each in self._responses(message, caller, stream=False)]
        if len(responses) != 1:
            problem = f"a rule gave this call {len(responses)} replies, but it can carry just one"
            raise CallError(ErrorKind.INTERNAL, problem)
        return responses[0]

    def stream(
        self, message: pb.GenerateRequest, caller: Caller
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        return self._responses(message, caller, stream=True)

    async def abort(self, message: pb.AbortRequest) -> pb.AbortResponse:
        await self._worker.abort_each(message.request_ids, self._dialect.semantics)
        return pb.AbortResponse()

    async def _responses(
        self, message: pb.GenerateRequest, caller: Caller, *, stream: bool
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        transfer: Prefill | Decode | None = None

        def translate() -> GenerateParams:
            nonlocal transfer
            for field in ignored_fields(message, self._dialect):
                self._ignored.note(field)
            if message.lora_name:
                self._lora.find(message.lora_name)
            transfer = self._transfers.decode(*transfer_params(message))
            headers = caller.headers()
            return decode(message, headers, transfer, self._dialect, self._deployment, stream)

        caller.gets_versions = self._dialect.has_additions
        info = call_info("Generate", message.request_id, message, caller, _prompt)
        encoder, is_first = Encoder(message, self._deployment.metadata), True
        replies = self._worker.generate(caller, info, translate, _DELTAS)
        async with contextlib.aclosing(replies):
            async for reply in replies:
                response = encoder.outputs(reply)
                if is_first and stream:
                    yield pb.GenerateResponse(prompt_info=encoder.prompt_info(reply.update))
                elif is_first:
                    response.prompt_info.CopyFrom(encoder.prompt_info(reply.update))
                is_first, finish = False, reply.update.finish
                if finish and finish.reason != "abort" and isinstance(transfer, Prefill):
                    directions = self._transfers.directions(transfer)
                    response.outputs.finish_info.kv_transfer_params.update(directions)
                if reply.tokens or finish:
                    yield response


def _prompt(message: pb.GenerateRequest) -> Prompt:
    return Prompt(message.token_ids.ids, message.text)
