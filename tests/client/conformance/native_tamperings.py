"""Ways to break the native services, for the checks and the adapters that only they use."""

from tests.client.conformance.proxy import at, on, put, replies, requests, stream

SGLANG, VLLM = "sglang-api-v1", "vllm-native"


def frames(edit, when=lambda call: True):
    return replies("Generate", lambda item: item.HasField("frame") and edit(item.frame), when)


def outputs(edit):
    return replies("GenerateStream", lambda each: each.HasField("outputs") and edit(each.outputs))


def sampling(**fields):
    return requests(at("sampling_params.one", put(**fields)))


def first_frame(edit):
    def change(items):
        edit(items[0].frame)
        return items

    return stream(change, lambda call: call.request.stream)


def is_streamed(call):
    return call.request.stream


def fails_the_whole_batch(items):
    return [item for item in items if item.HasField("error")]


def ends_before_the_reason(call):
    for reply in call.forward():
        if reply.HasField("outputs"):
            reply.outputs.ClearField("finish_info")
        yield reply


def shorter(old):
    return old[:-1]


NATIVE_TAMPERINGS = [
    (SGLANG, "stream/cumulative-frames-only-grow", first_frame(put(text="?"))),
    (SGLANG, "stream/cumulative-frames-only-grow", first_frame(at("output_ids", put(ids=[1])))),
    (SGLANG, "stream/chunks-are-incremental", frames(at("output_ids", put(ids=lambda i: i[-1:])))),
    (SGLANG, "parallel/count-is-served-or-refused", sampling(n=1)),
    (SGLANG, "text/agrees-with-the-ids", frames(put(text=shorter), is_streamed)),
    (SGLANG, "text/leaves-out-the-stop-string", sampling(no_stop_trim=True)),
    (SGLANG, "text/held-back-is-released", frames(put(text=""))),
    (
        SGLANG,
        "text/prompt-reads-as-its-ids",
        requests(at("text", put(one=shorter)), lambda call: call.request.HasField("text")),
    ),
    (SGLANG, "text/detokenize", replies("Detokenize", put(text=shorter))),
    (SGLANG, "batch/items-answer-as-they-do-alone", frames(put(index=lambda old: 2 - old))),
    (SGLANG, "batch/bad-item-harms-no-other", stream(fails_the_whole_batch)),
    (SGLANG, "limits/output-ends-with-the-context", sampling(max_new_tokens=4)),
    (
        SGLANG,
        "validation/status-is-invalid-argument",
        replies("Generate", lambda r: r.HasField("error") and at("error.error", put(code=500))(r)),
    ),
    (VLLM, "stream/ends-with-one-complete", on("GenerateStream", ends_before_the_reason)),
    (VLLM, "parallel/count-is-served-or-refused", requests(at("sampling", put(num_sequences=1)))),
    (VLLM, "usage/chunks-count-their-tokens", outputs(put(num_tokens=0))),
    (
        VLLM,
        "usage/streamed-complete-has-the-total",
        outputs(lambda o: o.HasField("finish_info") and put(num_output_tokens=1)(o.finish_info)),
    ),
    (
        VLLM,
        "scoring/only-the-first-has-no-value",
        replies("Generate", at("prompt_info", put(ranks=lambda old: [1] * len(old)))),
    ),
    (VLLM, "sampling/seed-repeats", requests(lambda each: each.sampling.ClearField("seed"))),
    (VLLM, "text/agrees-with-the-ids", outputs(put(text=shorter))),
]
