"""The RPCs for scripts and the journal."""

from functools import partial
from typing import Any

from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.script import Rule

from ...worker import checks, executors, limits
from ...worker.errors import backend_errors
from ...worker.worker import Worker
from .journal import render_journal


class ScriptingRpcs:
    def __init__(self, worker: Worker) -> None:
        self._scripting, self._tokenizer = worker.scripting, worker.deployment.tokenizer
        self._pool = worker.deployment.executors.journal

    async def set_script(self, message: pb.SetScriptRequest) -> pb.SetScriptResponse:
        checks.count("rules", message.ByteSize(), limits.SCRIPT_BYTES, "bytes")
        checks.count("rules", len(message.rules), limits.RULES)
        await self._scripting.set_rules(map(_rule, message.rules))
        return pb.SetScriptResponse(last_rule_field=max(pb.Rule.DESCRIPTOR.fields_by_number))

    async def release_stalls(self, _: pb.ReleaseStallsRequest) -> pb.ReleaseStallsResponse:
        return pb.ReleaseStallsResponse(released=self._scripting.release_stalls())

    async def read_journal(self, wanted: pb.ReadJournalRequest) -> pb.ReadJournalResponse:
        entries = await self._scripting.read_journal(
            arrived=wanted.arrived, ended=wanted.ended, stalled=wanted.stalled
        )
        with backend_errors("ReadJournal"):
            render = partial(render_journal, entries, self._tokenizer)
            return await executors.run(self._pool, render)


def _rule(message: pb.Rule) -> Rule:
    given = _set_fields(message)
    for name in ("prompt_ids_prefix", "chunks", "interleave"):
        given[name] = list(given.get(name, ()))
    given["embedding"] = list(message.embedding) or None
    given["logprobs"] = [list(each.values) for each in message.logprobs] or None
    given["tool_calls"] = [
        {"name": call.name, "arguments": call.arguments_json} for call in message.tool_calls
    ]
    if "load" in given:
        given["load"] = _set_fields(message.load)
    kinds = {output.WhichOneof("content") for output in given.pop("outputs", ())}
    if kinds == {"text"}:
        given["text"] = [output.text for output in message.outputs]
    elif kinds == {"tokens"}:
        given["tokens"] = [list(output.tokens.ids) for output in message.outputs]
    elif kinds:
        raise ValueError("outputs must all have text, or all have tokens")
    return Rule(**given)


def _set_fields(message: pb.Rule | pb.ReportedLoad) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}
