"""The RPCs for scripts and the journal."""

from functools import partial
from typing import Any

from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.script import Rule

from ...cancellation import stop_if_cancelled
from ...worker import checks, executors, limits
from ...worker.context import Prompt
from ...worker.errors import backend_errors
from ...worker.scripting.journal import Entry, prompt_text
from ...worker.worker import Worker


class ScriptingRpcs:
    def __init__(self, worker: Worker) -> None:
        self._scripting, self._tokenizer = worker.scripting, worker.deployment.tokenizer
        self._pool = worker.deployment.executors.journal

    async def set_script(self, message: pb.SetScriptRequest) -> pb.SetScriptResponse:
        checks.count("rules", message.ByteSize(), limits.SCRIPT_BYTES, "bytes")
        checks.count("rules", len(message.rules), limits.RULES)
        await self._scripting.set_rules(map(_rule, message.rules))
        return pb.SetScriptResponse()

    async def release_stalls(self, _: pb.ReleaseStallsRequest) -> pb.ReleaseStallsResponse:
        return pb.ReleaseStallsResponse(released=self._scripting.release_stalls())

    async def read_journal(self, wanted: pb.ReadJournalRequest) -> pb.ReadJournalResponse:
        entries = await self._scripting.read_journal(
            arrived=wanted.arrived, ended=wanted.ended, stalled=wanted.stalled
        )
        with backend_errors("ReadJournal"):
            return await executors.run(self._pool, partial(self._render, entries))

    def _render(self, entries: list[Entry]) -> pb.ReadJournalResponse:
        """List every call, and add the newest calls' messages for as long as they fit."""
        calls = [self._call(entry, with_request=False) for entry in entries]
        bytes_left = limits.JOURNAL_REPLY_BYTES - sum(call.ByteSize() for call in calls)
        for place in reversed(range(len(entries))):
            stop_if_cancelled()
            whole = self._call(entries[place], with_request=True)
            bytes_left -= whole.ByteSize() - calls[place].ByteSize()
            if bytes_left < 0:
                break
            calls[place] = whole
        return pb.ReadJournalResponse(calls=calls)

    def _call(self, entry: Entry, *, with_request: bool) -> pb.Call:
        prompt, as_json = entry.read(entry.data) if with_request and entry.data else (Prompt(), "")
        return pb.Call(
            number=entry.number,
            rpc=entry.operation,
            request_id=entry.request_id,
            prompt_ids=prompt.ids,
            prompt=prompt_text(prompt, self._tokenizer),
            request_json=as_json,
            metadata=entry.headers,
            outcome=entry.outcome or ("stalled" if entry.is_stalled else "running"),
            message=entry.message,
            rule=entry.rule,
            output_tokens=entry.output_tokens,
        )


def _rule(message: pb.Rule) -> Rule:
    given: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    for name in ("prompt_ids_prefix", "chunks", "interleave"):
        given[name] = list(given.get(name, ()))
    kinds = {output.WhichOneof("content") for output in given.pop("outputs", ())}
    if kinds == {"text"}:
        given["text"] = [output.text for output in message.outputs]
    elif kinds == {"tokens"}:
        given["tokens"] = [list(output.tokens.ids) for output in message.outputs]
    elif kinds:
        raise ValueError("outputs must all have text, or all have tokens")
    return Rule(**given)
