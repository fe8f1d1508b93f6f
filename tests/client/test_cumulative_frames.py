"""A frame that repeats a long output takes no more Python work than one that repeats little."""

import math
import sys

from sglang_scheduler._input.request import parse_request
from sglang_scheduler._wire import dialects, registry
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb


def frame(count):
    entries = {"entries": [{"token_id": i, "logprob": -1, "text": "a"} for i in range(count)]}
    rows = [{"row": {"entries": [{"token_id": 1, "logprob": -1}]}}] * count
    meta = {"prompt_tokens": 2, "completion_tokens": count, "output_token_logprobs": entries}
    meta |= {"output_top_logprobs": rows, "output_token_ids_logprobs": rows}
    body = {"text": "a" * count, "output_ids": {"ids": range(count)}, "meta_info": meta}
    return pb.GenerateStreamItem(frame=body).SerializeToString()


def lines_to_read_the_token_after(count):
    request = parse_request("Hi", {"top_logprobs": 1, "token_ids_logprob": [1]}, stream=True)
    codec = registry.codec_for(dialects.SGLANG_NATIVE)
    read, data, events = codec.generate(request, "Hi", str).read, frame(count + 1), []
    read(frame(count))

    def trace(_frame, event, _argument):
        events.append(event)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        update = read(data)
    finally:
        sys.settrace(earlier)
    assert (update.token_ids, update.text, len(update.logprobs)) == ([count], "a", 1)
    return events.count("line")


def test_old_tokens_cost_no_python_work():
    lines = [min(lines_to_read_the_token_after(count) for _ in range(2)) for count in (1, 500)]
    assert lines[0] == lines[1] > 0


def test_a_logprob_with_no_value_is_not_taken_for_certainty():
    request = parse_request([7], {"token_ids_logprob": [1, 2]}, stream=True)
    entries = {"entries": [{"token_id": 1, "logprob": 0}, {"token_id": 2}]}
    meta = {"completion_tokens": 1, "output_token_ids_logprobs": [{"row": entries}]}
    meta["output_token_logprobs"] = {"entries": [{"token_id": 2}]}
    item = pb.GenerateStreamItem(frame={"output_ids": {"ids": [2]}, "meta_info": meta})
    read = registry.codec_for(dialects.SGLANG_NATIVE).generate(request, [7], str).read
    (record,) = read(item.SerializeToString()).logprobs
    assert (record.logprob, record.requested) == (-math.inf, {1: 0, 2: -math.inf})
