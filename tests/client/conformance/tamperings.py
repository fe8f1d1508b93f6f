"""For each check, a way to break a server that the check is there to find."""

import math
import secrets

from grpc import StatusCode

from sglang_scheduler.proto.sglang import common_pb2
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.client.conformance import faults
from tests.client.conformance.proxy import (
    again,
    at,
    chunks,
    completes,
    each,
    honest,
    ignores,
    on,
    params,
    put,
    refusals,
    refuses,
    replies,
    requests,
    stream,
)


def model(**fields):
    return replies("GetModelInfo", put(**fields))


def embeds(**fields):
    return replies("Embed", put(**fields))


def outputs(when=lambda call: True, **fields):
    return completes(at("output_logprobs", put(**fields)), when)


def top_rows(edit, when=lambda call: True):
    return completes(at("output_logprobs.top_logprobs", edit), when)


def scores(edit, when=lambda call: True):
    return completes(at("input_logprobs", edit), when)


def seed(value):
    return params(lambda p: p.custom_params.update({"sampling_seed": value()}))


def prompt_length(call):
    return len(call.request.tokenized.input_ids)


lower = each(lambda value: value - 1)
nan = each(lambda _: math.nan)
lower_scores = at("token_logprobs", lambda e: e.HasField("value") and put(value=e.value - 1)(e))
deaf_to_abort = on("Abort", lambda call: [pb.AbortResponse(success=True)])
accepting = on("Generate", faults.serves_anything)
unconstrained = ignores("constraint")
warm = again(lambda call: tuple(call.request.tokenized.input_ids[:64]))

TAMPERINGS = {
    "info/healthy": replies("HealthCheck", put(healthy=False)),
    "info/standard-health-service": replies("Check", put(status=2)),
    "info/model-is-named": model(model_path="", served_model_name=""),
    "info/input-limit-fits-the-context": model(max_context_length=10),
    "info/special-tokens-are-real": model(eos_token_ids=[]),
    "info/json-fields-parse": model(preferred_sampling_params="{'top_p': 1}"),
    "info/server-state-is-filled": replies("GetServerInfo", put(server_type="")),
    "info/no-secrets-in-server-args": replies(
        "GetServerInfo", lambda r: r.server_args.update({"api_key": "made-up"})
    ),
    "info/loads-add-up": replies("GetLoads", at("loads", put(num_total_reqs=99))),
    "info/tokenizer-bundle-is-intact": replies("GetTokenizer", put(data=lambda data: data[1:])),
    "stream/ends-with-one-complete": stream(lambda replies: replies[:-1]),
    "stream/no-chunks-unless-asked": requests(put(stream=True)),
    "stream/request-id-is-echoed": replies("Generate", put(request_id=lambda old: f"{old}-0")),
    "stream/chunks-are-incremental": stream(faults.cumulative_chunks),
    "stream/every-token-is-in-a-chunk": stream(lambda replies: replies[:-2] + replies[-1:]),
    "stream/complete-holds-the-whole-sample": completes(put(output_ids=lambda ids: ids[-1:])),
    "stream/interval-loses-nothing": chunks(put(token_ids=lambda ids: ids[-1:])),
    "stream/options-combine": on(
        "Generate",
        refuses(StatusCode.INTERNAL, "oops"),
        lambda c: c.request.stream and c.params.n > 1,
    ),
    "parallel/count-is-served-or-refused": params(put(n=1)),
    "parallel/streamed-samples-each-complete": stream(lambda replies: replies[:-1]),
    "parallel/unstreamed-samples-are-indexed": completes(put(index=0)),
    "parallel/chunks-belong-to-open-samples": stream(lambda replies: replies + replies[:1]),
    "parallel/samples-end-independently": stream(faults.ends_with_the_first_sample),
    "parallel/samples-differ": stream(faults.copies_the_first_sample),
    "usage/prompt-tokens-in-every-message": chunks(put(prompt_tokens=0)),
    "usage/completion-tokens-are-per-sample": completes(put(completion_tokens=12)),
    "usage/chunks-count-their-tokens": chunks(put(completion_tokens=1)),
    "usage/streamed-complete-has-the-total": completes(put(completion_tokens=1)),
    "usage/output-leaves-out-the-prompt": on("Generate", faults.echoes_the_prompt),
    "logprobs/absent-unless-asked": requests(put(return_logprob=True)),
    "logprobs/one-for-each-token": outputs(token_logprobs=lambda values: values[1:]),
    "logprobs/travel-with-their-chunk": chunks(lambda c: c.ClearField("output_logprobs")),
    "logprobs/are-probabilities": outputs(token_logprobs=each(abs)),
    "logprobs/top-rows-have-the-asked-size": requests(put(top_logprobs_num=2)),
    "logprobs/top-rows-are-sorted": top_rows(put(values=sorted)),
    "logprobs/top-rows-hold-the-best": top_rows(faults.loses_the_last_of_the_best),
    "logprobs/greedy-token-tops-its-row": outputs(token_logprobs=lower),
    "logprobs/temperature-rule": params(put(temperature=1)),
    "logprobs/come-before-truncation": top_rows(
        put(values=[0, -math.inf, -math.inf]), lambda call: call.params.top_k == 1
    ),
    "logprobs/no-nan-from-a-narrow-sampler": top_rows(put(values=nan)),
    "logprobs/of-named-tokens": requests(put(token_ids_logprob=lambda ids: ids[::-1])),
    "scoring/covers-the-prompt": requests(put(logprob_start_len=1)),
    "scoring/only-the-first-has-no-value": scores(lambda s: put(value=0)(s.token_logprobs[0])),
    "scoring/top-rows-are-aligned": scores(lambda s: s.top_logprobs.pop(0)),
    "scoring/starts-where-asked": requests(put(logprob_start_len=0)),
    "scoring/absent-from-minus-one": scores(lambda s: s.token_logprobs.add()),
    "scoring/comes-in-the-first-chunk": stream(faults.scores_in_every_chunk),
    "scoring/needs-no-output": params(put(max_new_tokens=lambda old: old or 16)),
    "scoring/agrees-with-sampling": scores(lower_scores),
    "scoring/long-output-is-batch-invariant": scores(
        lower_scores, lambda call: prompt_length(call) >= 256
    ),
    "sampling/temperature-zero-is-greedy": params(put(temperature=1)),
    "sampling/top-k": ignores("top_k"),
    "sampling/top-p": ignores("top_p"),
    "sampling/min-p": ignores("min_p"),
    "sampling/zeros-mean-defaults": on(
        "Generate", refuses(StatusCode.INVALID_ARGUMENT, "top_p"), lambda c: not c.params.top_p
    ),
    "sampling/logit-bias": ignores("logit_bias"),
    "sampling/frequency-penalty": ignores("frequency_penalty"),
    "sampling/presence-penalty": ignores("presence_penalty"),
    "sampling/seed-repeats": ignores("custom_params"),
    "sampling/seeds-differ": seed(lambda: 1),
    "sampling/seeded-samples-differ": stream(faults.copies_the_first_sample),
    "stops/eos": params(put(ignore_eos=True)),
    "stops/ignore-eos": ignores("ignore_eos"),
    "stops/token-id": ignores("stop_token_ids"),
    "stops/token-stays-in-the-output": completes(put(output_ids=lambda ids: ids[:-1])),
    "stops/token-outranks-the-limit": completes(put(finish_reason="length")),
    "stops/ignore-eos-rule-for-token-ids": ignores("ignore_eos"),
    "stops/min-new-tokens": ignores("min_new_tokens"),
    "stops/string-across-tokens": params(put(stop=lambda stops: stops[:1])),
    "stops/string-across-chunks": params(put(stop=[]), lambda c: c.params.stream_interval > 1),
    "stops/string-is-not-sought-in-the-prompt": requests(faults.reads_stops_in_the_prompt),
    "stops/partial-string-is-released": params(put(stop=each(lambda stop: stop[:-1]))),
    "stops/multi-byte-string": params(put(stop=lambda stops: list(filter(str.isascii, stops)))),
    "stops/broken-utf8-flows": stream(lambda replies: replies[-1:]),
    "limits/max-new-tokens": params(put(max_new_tokens=lambda old: old + 1)),
    "limits/reason-is-length": completes(put(finish_reason="stop")),
    "limits/zero-is-not-unset": params(put(max_new_tokens=lambda old: old or 16)),
    "limits/output-ends-with-the-context": completes(put(output_ids=[1] * 64)),
    "limits/unset-runs-to-the-context": params(put(max_new_tokens=1)),
    "limits/long-prompt-is-refused": requests(at("tokenized", put(input_ids=lambda ids: ids[:9]))),
    "limits/refusal-gives-the-length": refusals(details="bad request"),
    "validation/status-is-invalid-argument": refusals(StatusCode.INTERNAL),
    "validation/error-names-the-field": refusals(details="bad request"),
    "validation/error-has-no-traceback": refusals(details="Traceback (most recent call last):"),
    "validation/refusals-leave-it-serving": on("Generate", faults.trips_a_breaker),
    "validation/temperature": params(put(temperature=abs)),
    "validation/top-p": ignores("top_p"),
    "validation/min-p": ignores("min_p"),
    "validation/penalties": ignores("presence_penalty"),
    "validation/minimum-above-the-limit": ignores("min_new_tokens"),
    "validation/empty-prompt": accepting,
    "validation/token-outside-the-vocabulary": accepting,
    "validation/empty-request-id": requests(put(request_id=lambda old: old or "made-up")),
    "constraints/regex": unconstrained,
    "constraints/ebnf": unconstrained,
    "constraints/json-schema": unconstrained,
    "constraints/json-schema-references": params(
        put(json_schema=lambda text: text.replace("$defs/Item", "$defs/Other"))
    ),
    "constraints/dangling-reference-is-refused": unconstrained,
    "constraints/bad-regex-is-refused": unconstrained,
    "constraints/structural-tag-with-structures": unconstrained,
    "constraints/structural-tag-with-format": unconstrained,
    "constraints/hold-for-every-sample": chunks(lambda c: c.index and put(token_ids=[120])(c)),
    "constraints/no-nan-in-logprobs": top_rows(put(values=nan)),
    "cache/hit-changes-nothing": outputs(warm, token_logprobs=lower),
    "cache/shared-prefix-changes-nothing": outputs(
        lambda call: call.request.logprob_start_len < 0, token_logprobs=lower
    ),
    "cache/new-prompt-is-not-counted": completes(put(cached_tokens=64)),
    "cache/last-token-is-never-counted": completes(put(cached_tokens=128), warm),
    "cache/scoring-bypasses-it": requests(put(logprob_start_len=112)),
    "cache/flush-empties-it": on(
        "FlushCache", lambda call: [common_pb2.FlushCacheResponse(success=True)]
    ),
    "cache/flush-is-refused-while-busy": faults.flushes_while_busy,
    "abort/ends-the-stream": deaf_to_abort,
    "abort/ends-every-sample": completes(lambda c: c.index and put(finish_reason="length")(c)),
    "abort/takes-an-exact-id": faults.aborts_by_prefix,
    "abort/unknown-id-is-no-success": deaf_to_abort,
    "abort/cancel-frees-the-work": faults.never_frees_work,
    "abort/deadline-frees-the-work": faults.never_frees_work,
    "abort/running-id-is-not-reused": requests(put(request_id=lambda _: secrets.token_hex())),
    "embed/length-is-embedding-dim": embeds(embedding_dim=3),
    "embed/counts-the-prompt": embeds(prompt_tokens=0),
    "embed/values-are-finite": embeds(embedding=nan),
    "embed/layouts-agree": embeds(embedding=lower),
    "embed/reads-the-whole-input": faults.embeds_only(slice(1)),
    "embed/is-batch-invariant": replies("Embed", put(embedding=lower), again()),
    "embed/empty-input-is-refused": on("Embed", faults.serves_anything),
    "embed/long-input-is-refused": faults.embeds_only(slice(9)),
    # The proxy of these two has gRPC's default settings, which is the fault.
    "transport/large-request-is-read": honest,
    "transport/keepalive-pings-are-allowed": honest,
}
