"""What the Python client makes of a call, in the words of the tables that Go's must pass too."""

import inspect
import math

from google.protobuf.message_factory import GetMessageClass

from sglang_scheduler import errors, info
from sglang_scheduler.types import Completion
from tests.support.blocking import Blocking


def message_types(schema, method):
    """A method's request and reply, in whichever schema."""
    services = schema.DESCRIPTOR.services_by_name.values()
    found = next(s.methods_by_name[method] for s in services if method in s.methods_by_name)
    return GetMessageClass(found.input_type), GetMessageClass(found.output_type)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if each not in (None, "", [])}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return "-Infinity" if value == -math.inf else value


def describe_token(token):
    rows = {name: list(getattr(token, name, {}).items()) for name in ("top", "requested")}
    return {"token_id": token.token_id, "logprob": token.logprob, **rows}


def describe_result(result, with_text=False):
    completions = [
        {
            "token_ids": each.token_ids,
            "text": each.text if with_text else None,
            "finish_reason": each.finish_reason,
            "matched_stop": each.matched_stop,
            "logprobs": list(map(describe_token, each.logprobs)),
            "next_token_logprobs": list(each.next_token_logprobs.items()),
            "reasoning_tokens": each.reasoning_tokens or None,
            "hidden_states": each.hidden_states,
            "routed_experts": each.routed_experts,
        }
        for each in result.completions
    ]
    return {
        "completions": completions,
        "prompt_logprobs": list(map(describe_token, result.prompt_logprobs)),
        "usage": pick(result.usage, "prompt_tokens", "cached_tokens", "completion_tokens"),
    }


def describe_change(change):
    if isinstance(change, info.BlockStored):
        parent = None if change.parent_hash is None else str(change.parent_hash)
        return {"stored": str(change.block_hash), "parent": parent, "token_ids": change.token_ids}
    is_removal = isinstance(change, info.BlockRemoved)
    return {"removed": str(change.block_hash)} if is_removal else "cleared"


def describe_error(error):
    if isinstance(error, errors.ServerError):
        fields = {"kind": "server", "code": error.code.name, "message": error.message}
        if isinstance(error, errors.ContextLengthError):
            fields |= {"kind": "context_length", **pick(error, "prompt_tokens", "limit")}
        return fields
    if isinstance(error, errors.IncompleteStreamError):
        return {"kind": "incomplete", "partial": describe_result(error.partial)}
    kinds = {errors.ProtocolError: "protocol", errors.UnsupportedError: "unsupported"}
    return {"kind": kinds.get(type(error), repr(error))}


def pick(value, *names):
    return {name: getattr(value, name) for name in names}


def outcome_of(client, case):
    """Makes a case's call, and returns its `events`, and its `result` or `error`."""
    outcome = {"events": []}
    try:
        outcome["result"] = perform(client, case["call"], {**case["arguments"]}, outcome["events"])
    except errors.SchedulerError as error:
        outcome["error"] = describe_error(error)
    return plain(outcome)


def perform(client, call, options, events):
    ids = options.pop("input_ids", []) * options.pop("repeat", 1)
    text = options.pop("text", None)
    if "logit_bias" in options:  # JSON's keys are text.
        options["logit_bias"] = {int(key): bias for key, bias in options["logit_bias"].items()}
    if call == "generate":
        return describe_result(client.generate(ids, decode=False, **options))
    if call == "stream":
        with client.stream(text or ids, **options) as stream:
            for event in stream:
                ended = isinstance(event, Completion)
                events.append([event.index, event.finish_reason if ended else event.token_ids])
            return describe_result(stream.result(), with_text=bool(text))
    if call == "score":
        score = client.score(ids, options["continuation"])
        tokens = [[each.token_id, each.logprob] for each in score.tokens]
        return {"tokens": tokens, **pick(score, "logprob", "is_greedy")}
    if call == "embed":
        return client.embed(ids, **options)
    if call == "health":
        return pick(client.health(), "healthy", "message")
    if call == "model_info":
        names = ("model_path", "vocab_size", "max_context_length", "eos_token_ids", "bos_token_id")
        return pick(client.model_info(), *names)
    if call == "protocol":
        return client.protocol()
    if call == "server_info":
        server = client.server_info()
        return {"version": server.sglang_version, **pick(server, "server_type", "is_paused")}
    if call == "loads":
        names = ("dp_rank", "num_running_reqs", "num_waiting_reqs")
        return [list(pick(load, *names).values()) for load in client.loads()]
    if call == "abort":
        return client.abort(options["request_id"])
    if call == "flush_cache":
        return client.flush_cache()
    if call == "list_loras":
        return {"count": len(client.list_loras())}
    batches = client.kv_events(**options)
    for batch in Blocking(batches, client._loop) if inspect.isasyncgen(batches) else batches:
        changes = list(map(describe_change, batch.events))
        events.append({"sequence": batch.sequence_number, "changes": changes})
    return None
