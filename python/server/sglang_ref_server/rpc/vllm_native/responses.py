"""Replies as GenerateResponse messages."""

from collections.abc import Sequence

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...checkpoint.metadata import ModelMetadata
from ...engine.events import Finish, Token, Update
from ...worker.generation.framing import Reply

_REASONS = {
    "stop": pb.FinishInfo.STOP,
    "length": pb.FinishInfo.LENGTH,
    "abort": pb.FinishInfo.ABORTED,
}


class Encoder:
    """Writes the parts of one call's replies that its request asks for. It changes no state."""

    def __init__(self, message: pb.GenerateRequest, metadata: ModelMetadata) -> None:
        self._wanted, self._wants_ids = message.response, message.response.output_token_ids
        # The main EOS has a field of its own, unless it acts as one of the request's stop tokens.
        self._eos = () if message.stopping.ignore_eos else metadata.eos_token_ids[:1]

    def prompt_info(self, update: Update) -> pb.PromptInfo:
        prompt = update.request.prompt
        info = pb.PromptInfo(num_prompt_tokens=len(prompt))
        if self._wanted.prompt_token_ids:
            info.token_ids.extend(prompt)
        if update.prompt_scores:
            _add_logprobs(info, [Token(prompt[0], 0.0), *update.prompt_scores], ())
        return info

    def outputs(self, reply: Reply) -> pb.GenerateResponse:
        response, tokens, update = pb.GenerateResponse(), reply.tokens, reply.update
        outputs = response.outputs
        outputs.index, outputs.text, outputs.num_tokens = reply.index, reply.text, len(tokens)
        if self._wants_ids:
            outputs.token_ids.extend([token.token_id for token in tokens])
        if (logprobs := update.request.logprobs) is not None:
            _add_logprobs(outputs, tokens, logprobs.token_ids)
        if update.finish is not None:
            self._fill_finish(outputs.finish_info, update.finish, reply)
        return response

    def _fill_finish(self, info: pb.FinishInfo, finish: Finish, reply: Reply) -> None:
        info.finish_reason = _REASONS[finish.reason]
        info.num_output_tokens = count = reply.completion_tokens
        info.num_cached_tokens = reply.update.cached_tokens
        if isinstance(matched := finish.matched, str):
            info.stop_string = matched
        elif matched is not None and matched in self._eos:
            info.eos_token_id = matched
        elif matched is not None:
            info.stop_token_id = matched
        info.weight_versions.SetInParent()
        versions = reply.update.versions
        for (version, start), (_, end) in zip(versions, (*versions[1:], ("", count)), strict=False):
            if start < (end := min(end, count)):
                info.weight_versions.spans.add(version=version, start=start, end=end)


def _add_logprobs(
    message: pb.PromptInfo | pb.SequenceOutput, tokens: Sequence[Token], named: Sequence[int]
) -> None:
    """A candidate's rank is its place in the row, also where the caller named the candidates."""
    for token in tokens:
        assert token.logprob is not None
        message.logprobs.append(token.logprob)
        message.ranks.append(token.rank)
        row = message.candidate_tokens.add().tokens
        values = token.requested_logprobs if named else token.top_logprobs
        for rank, (token_id, value) in enumerate(zip(named or token.top_ids, values, strict=True)):
            row.add(id=token_id, logprob=value, rank=rank + 1)
