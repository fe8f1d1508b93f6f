"""A GenerateRequest as the worker's parameters."""

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....config import ServerConfig
from ....worker import checks, limits
from ....worker.errors import invalid
from ....worker.generation.params import Decode, GenerateParams, Grammar, Prefill
from .custom_params import EXPERTS_KEY, CustomParams
from .dialects import Dialect
from .images import decode_images

_PARAMS, _TRANSFER = "sampling_params", "disaggregated_params"
_NO_TRANSFER = "2.2.2.2"  # SGLang marks warm-up and health requests with this host.
_IN_PARAMS = (
    *("n", "stream_interval", "temperature", "top_k", "top_p", "min_p", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("max_new_tokens", "min_new_tokens", "stop", "stop_token_ids"),
)
FIELD_NAMES = {name: f"{_PARAMS}.{name}" for name in _IN_PARAMS} | {
    "prompt": "tokenized.input_ids",
    "adapter": "lora_id",
    "cache_salt": f"{_PARAMS}.custom_params.cache_salt",
    "priority": f"{_PARAMS}.custom_params.priority",
    "logit_processor": "custom_logit_processor",
    "hidden_states": "return_hidden_states",
    **dict.fromkeys(("routed_experts", "experts_from"), f"{_PARAMS}.custom_params.{EXPERTS_KEY}"),
    "logprobs": "top_logprobs_num, token_ids_logprob",
    "top_logprobs": "top_logprobs_num",
    "prompt_top_logprobs": "top_logprobs_num",
    "logprob_start": "logprob_start_len",
}


def decode_generate(
    message: pb.GenerateRequest, dialect: Dialect, config: ServerConfig
) -> GenerateParams:
    params, logprobs = message.sampling_params, message.return_logprob
    custom = CustomParams(params.custom_params)
    experts_from = custom.integer(EXPERTS_KEY, -1, 2**31 - 1)
    return GenerateParams(
        field_names=FIELD_NAMES,
        semantics=dialect.semantics,
        request_id=message.request_id,
        prompt=message.tokenized.input_ids,
        n=params.n or 1,
        seed=custom.integer("sampling_seed", 0, limits.SEED),
        priority=custom.integer("priority", -(2**31), 2**31 - 1) or 0,
        stream=message.stream,
        stream_interval=params.stream_interval,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias=params.logit_bias,
        grammar=_grammar(params),
        require_reasoning=message.require_reasoning,
        logit_processor=message.custom_logit_processor,
        processor_arguments=custom.arguments(has_processor=bool(message.custom_logit_processor)),
        max_new_tokens=params.max_new_tokens if params.HasField("max_new_tokens") else None,
        min_new_tokens=params.min_new_tokens,
        stop=params.stop,
        stop_token_ids=params.stop_token_ids,
        ignore_eos=params.ignore_eos,
        logprobs=logprobs,
        top_logprobs=message.top_logprobs_num,
        token_ids_logprob=message.token_ids_logprob,
        logprob_start=message.logprob_start_len if logprobs else -1,
        prompt_top_logprobs=message.top_logprobs_num if logprobs else 0,
        hidden_states=message.return_hidden_states,
        routed_experts=experts_from is not None,
        experts_from=experts_from or 0,
        adapter=message.lora_id,
        cache_salt=custom.cache_salt(),
        input_embeds=message.input_embeds,
        images=decode_images(message.mm_inputs),
        transfer=_transfer(message, config),
        data_parallel_rank=message.data_parallel_rank,
        log_timings=message.log_metrics,
    )


def _grammar(params: pb.SamplingParams) -> Grammar | None:
    kind = params.WhichOneof("constraint")
    text: str = getattr(params, kind) if kind else ""
    return Grammar(f"{_PARAMS}.{kind}", kind, text) if kind and text else None


def _transfer(message: pb.GenerateRequest, config: ServerConfig) -> Prefill | Decode | None:
    """Both halves get the same message at the same time, so the worker's mode picks its role."""
    given, mode = message.disaggregated_params, config.disaggregation_mode
    if message.HasField("disaggregated_params") != config.is_disaggregated:
        needs_it = config.is_disaggregated
        raise invalid(
            _TRANSFER, f"a {mode} worker needs it" if needs_it else "needs --disaggregation-mode"
        )
    if not config.is_disaggregated or given.bootstrap_host == _NO_TRANSFER:
        return None
    room_field = f"{_TRANSFER}.bootstrap_room"
    room = str(checks.integer(room_field, given.bootstrap_room, 0, 2**31 - 1))
    if mode == "prefill":
        return Prefill(room=room, room_field=room_field, awaits_peer=True)
    return Decode(
        room=room,
        host=given.bootstrap_host,
        host_field=f"{_TRANSFER}.bootstrap_host",
        port=given.bootstrap_port,
        port_field=f"{_TRANSFER}.bootstrap_port",
        scores_prompt=False,
    )
