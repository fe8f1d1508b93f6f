"""The RPCs for scripts and the journal."""

import asyncio
import copy
import json
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format

from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.script import Rule

from ...worker import checks, limits
from ...worker.errors import invalid
from ...worker.scripting import CallInfo, Script
from ...worker.scripting.journal import Entry
from ...worker.worker import Site


class Testing:
    def __init__(self, site: Site) -> None:
        self._stage, self._deployment = site.stage, site.deployment

    async def set_script(self, message: pb.SetScriptRequest) -> pb.SetScriptResponse:
        checks.count("rules", message.ByteSize(), limits.SCRIPT_BYTES, "bytes")
        checks.count("rules", len(message.rules), limits.RULES)
        await self._stage.follow(await asyncio.to_thread(self._script, message.rules))
        return pb.SetScriptResponse()

    async def release_stalls(self, _: pb.ReleaseStallsRequest) -> pb.ReleaseStallsResponse:
        return pb.ReleaseStallsResponse(released=self._stage.release_stalls())

    async def read_journal(self, wanted: pb.ReadJournalRequest) -> pb.ReadJournalResponse:
        while not (journal := self._stage.journal).has(
            wanted.arrived, wanted.ended, wanted.stalled
        ):
            await journal.changed.wait()
        entries = list(map(copy.copy, journal.entries))  # As they are now.
        return await asyncio.to_thread(self._render, entries)

    def _render(self, entries: list[Entry]) -> pb.ReadJournalResponse:
        calls, room = [], limits.JOURNAL_REPLY_BYTES
        for entry in reversed(entries):
            entry.data = entry.data if room > 0 else b""
            calls.append(self._call(entry))
            room -= calls[-1].ByteSize()
        return pb.ReadJournalResponse(calls=reversed(calls))

    def _script(self, messages: Sequence[pb.Rule]) -> Script:
        script = Script(self._deployment)
        for place, message in enumerate(messages):
            try:
                script.add(_rule(message))
            except (TypeError, ValueError) as error:
                raise invalid(f"rules[{place}]", str(error)) from None
        return script

    def _call(self, entry: Entry) -> pb.Call:
        arrival = CallInfo(entry.rpc, entry.kind.FromString(entry.data))
        return pb.Call(
            number=entry.number,
            rpc=entry.rpc,
            request_id=entry.request_id,
            prompt_ids=arrival.prompt_ids,
            prompt=arrival.prompt(self._deployment.tokenizer),
            request_json=_as_json(arrival.message) if entry.data else "",
            metadata=entry.metadata,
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


def _as_json(message: Any) -> str:
    try:
        return json.dumps(json_format.MessageToDict(message, preserving_proto_field_name=True))
    except (ValueError, RecursionError, json_format.Error):  # Such as a Struct with NaN in it.
        return ""
