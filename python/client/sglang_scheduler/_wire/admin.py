"""The calls of proto/admin.proto that script a worker and read its journal."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from google.protobuf.message import Message

from sglang_scheduler._checks import shown
from sglang_scheduler._wire import status
from sglang_scheduler._wire.rpc import Rpc, unary
from sglang_scheduler.errors import ProtocolError, ServerError, UnsupportedError
from sglang_scheduler.journal import Call, CallState, Outcome
from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.script import Rule

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)
_FIRST_RELEASES_LAST_FIELD = 22


def set_script(rules: Sequence[Rule]) -> Rpc[UnsupportedError | None]:
    """If the call gives an error, raise it after emptying the script, which the server misread."""
    request = pb.SetScriptRequest(rules=[_rule(rule) for rule in rules])

    def ignored_field(reply: pb.SetScriptResponse) -> UnsupportedError | None:
        last = reply.last_rule_field or _FIRST_RELEASES_LAST_FIELD
        for place, rule in enumerate(request.rules):
            for field, _ in rule.ListFields():
                if field.number > last:
                    problem = "needs a newer sglang-ref-server. The script is now empty"
                    return UnsupportedError(f"rules[{place}]: {field.name} {problem}")
        return None

    return admin_rpc("SetScript", request, pb.SetScriptResponse, ignored_field)


def release_stalls() -> Rpc[int]:
    request = pb.ReleaseStallsRequest()
    return admin_rpc(
        "ReleaseStalls", request, pb.ReleaseStallsResponse, lambda reply: reply.released
    )


def reset() -> Rpc[None]:
    return admin_rpc("Reset", pb.ResetRequest(), pb.ResetResponse, lambda _: None)


def read_journal(count: int = 0, state: CallState = "arrived") -> Rpc[list[Call]]:
    """Describe a call that returns the whole journal, once `count` calls are in that state."""
    request = pb.ReadJournalRequest()
    setattr(request, state, count)
    return admin_rpc(
        "ReadJournal", request, pb.ReadJournalResponse, lambda reply: list(map(_call, reply.calls))
    )


def admin_rpc(name: str, request: Message, reply: type[_M], convert: Callable[[_M], _T]) -> Rpc[_T]:
    def on_error(error: ServerError) -> NoReturn:
        if status.means_no_such_rpc(error):
            raise UnsupportedError(
                f"the server has no {name} call. It takes sglang-ref-server with --enable-admin"
            )
        raise error

    rpc = unary(f"/sglang_ref_server.admin.v1.Admin/{name}", request, reply, convert)
    return dataclasses.replace(rpc, on_error=on_error)


def _rule(rule: Rule) -> pb.Rule:
    if not isinstance(rule, Rule):
        raise TypeError(f"script takes each Rule as an argument of its own, got {shown(rule)}")
    values = dataclasses.asdict(rule)
    del values["tokens"]
    text = values.pop("text")
    outputs = [pb.Output(tokens=pb.TokenIds(ids=ids)) for ids in rule._by_sample("tokens")]
    if text is not None:
        outputs = [pb.Output(text=each) for each in ([text] if isinstance(text, str) else text)]
    values["logprobs"] = [pb.Logprobs(values=each) for each in rule._by_sample("logprobs")]
    values["tool_calls"] = [
        pb.ToolCall(name=call["name"], arguments_json=json.dumps(call["arguments"]))
        for call in rule.tool_calls or ()
    ]
    return pb.Rule(outputs=outputs, **values)


def _call(call: pb.Call) -> Call:
    try:
        request: dict[str, Any] = json.loads(call.request_json or "{}")
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"the request of call {call.number} is not JSON") from error
    return Call(
        number=call.number,
        rpc=call.rpc,
        request_id=call.request_id,
        prompt=call.prompt,
        prompt_ids=tuple(call.prompt_ids),
        request=request,
        metadata=dict(call.metadata),
        outcome=cast(Outcome, call.outcome),
        message=call.message,
        rule=call.rule if call.HasField("rule") else None,
        output_tokens=call.output_tokens,
    )
