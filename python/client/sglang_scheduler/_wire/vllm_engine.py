"""What vLLM's engine would die of, refuse or alter, whichever service leads to it."""

from sglang_scheduler._input.request import GREEDY_BELOW, Request
from sglang_scheduler._wire.dialects import Dialect

MAX_LOGPROBS = 20
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2.0  # vLLM would raise a lower one in silence.
_MAX_STOP_IDS = 128
# The sampler has tables of a fixed size, and the engine dies if one overflows. The table for
# min_tokens also holds the model's EOS ids.
_MAX_BIASES, _MAX_DELAYED_STOP_IDS, _MAX_NAMED_TOKENS = 1024, 120, 256


def check(dialect: Dialect, request: Request) -> None:
    temperature = request.temperature
    if GREEDY_BELOW <= temperature < _MIN_TEMPERATURE or temperature > _MAX_TEMPERATURE:
        raise dialect.refusal(f"temperature={temperature}: it takes 0, or 0.01 to 2")
    if request.top_logprobs > MAX_LOGPROBS:
        raise dialect.refusal(f"top_logprobs above {MAX_LOGPROBS}")
    if len(request.stop_token_ids) > _MAX_STOP_IDS:
        raise dialect.refusal(f"more than {_MAX_STOP_IDS} stop_token_ids")
    if request.min_new_tokens and len(request.stop_token_ids) > _MAX_DELAYED_STOP_IDS:
        raise dialect.refusal(f"min_new_tokens with over {_MAX_DELAYED_STOP_IDS} stop_token_ids")
    if len(request.logit_bias or ()) > _MAX_BIASES:
        raise dialect.refusal(f"more than {_MAX_BIASES} entries in logit_bias")
    if len(request.token_ids_logprob) > _MAX_NAMED_TOKENS:
        raise dialect.refusal(f"more than {_MAX_NAMED_TOKENS} entries in token_ids_logprob")
