"""The journal's entries as a message."""

from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.text import Tokenizer

from ...cancellation import stop_if_cancelled
from ...worker import limits
from ...worker.context import Prompt
from ...worker.scripting.journal import Entry, prompt_text


def render_journal(entries: list[Entry], tokenizer: Tokenizer | None) -> pb.ReadJournalResponse:
    """List every call, and add the newest calls' messages for as long as they fit."""
    calls = [_call(entry, tokenizer, with_request=False) for entry in entries]
    bytes_left = limits.JOURNAL_REPLY_BYTES - sum(call.ByteSize() for call in calls)
    for place in reversed(range(len(entries))):
        stop_if_cancelled()
        whole = _call(entries[place], tokenizer, with_request=True)
        bytes_left -= whole.ByteSize() - calls[place].ByteSize()
        if bytes_left < 0:
            break
        calls[place] = whole
    return pb.ReadJournalResponse(calls=calls)


def _call(entry: Entry, tokenizer: Tokenizer | None, *, with_request: bool) -> pb.Call:
    prompt, as_json = entry.read(entry.data) if with_request and entry.data else (Prompt(), "")
    return pb.Call(
        number=entry.number,
        rpc=entry.operation,
        request_id=entry.request_id,
        prompt_ids=prompt.ids,
        prompt=prompt_text(prompt, tokenizer),
        request_json=as_json,
        metadata=entry.headers,
        outcome=entry.outcome or ("stalled" if entry.is_stalled else "running"),
        message=entry.message,
        rule=entry.rule,
        output_tokens=entry.output_tokens,
    )
