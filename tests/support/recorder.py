"""Makes an engine's recording, and takes out of it what belongs to this machine or this run."""

import bisect
import dataclasses
import functools
import itertools
import re
import tempfile
import time
from pathlib import Path

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message

from sglang_scheduler import SchedulerClient
from sglang_scheduler._recording import file
from tests.support import recording
from tests.support.hub import SMOLLM
from tests.support.outcomes import outcome_of
from tests.support.recorded_differences import differences, fields_of
from tests.support.recorded_engines import id_field, table

_PATH = re.compile(r"""(?<![\w.:/>)\]-])/[\w.-]+(?:/[^\s"',:;()]+)+""")
_BOOT_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}:\d+")  # With a device number.
_CLOCK = re.compile(r"\[\d\d:\d\d:\d\d\]")  # The grammar compiler dates its errors.
_HTTP_HEADERS = ("date", "content-length")  # A refusal's trailers may be its only headers.


def warm_up(address):
    """Caches the cases' prompts, so that no count of cached tokens depends on earlier calls."""
    with SchedulerClient(address) as client:
        for prompt in table("cases")["cached_prompts"]:
            client.generate(prompt, max_new_tokens=1)


def refresh(engine, make_calls):
    """Rewrites the cases whose calls have changed, and leaves the others byte for byte.

    An engine that falls behind may join two chunks, so a change must show twice to count.
    """
    stored = _by_case(engine.recorded() if engine.path.exists() else [])
    cases = _by_case(make_calls())
    again = functools.cache(lambda: _by_case(make_calls()))

    def is_stored(name, calls):
        pair = ([fields_of(engine, call) for call in each] for each in (stored[name], calls))
        return not any(differences(*pair))

    for name, calls in cases.items():
        if name in stored and (is_stored(name, calls) or is_stored(name, again().get(name, []))):
            cases[name] = stored[name]
    file.write(engine.path, itertools.chain(*cases.values()), engine=engine.name)


def _by_case(calls):
    return {name: list(each) for name, each in itertools.groupby(calls, lambda call: call.case)}


def record(engine, address):
    """Returns the calls of every case. The engine must have no other callers meanwhile."""
    warm_up(address)
    with grpc.insecure_channel(address) as channel:
        raw = [_send_raw(engine, channel, each) for each in table("requests")["requests"]]
    calls = [call for call in raw if call] + _through_the_client(engine, address)
    hung = [call.case for call in calls if call.status in ("DEADLINE_EXCEEDED", "UNAVAILABLE")]
    assert not hung, f"{engine.name} hung or died on {hung}"
    return [scrubbed(engine, call) for call in calls]


def _through_the_client(engine, address):
    cases, starts = engine.cases(), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "calls.jsonl")
        with recording.proxy(address, path) as proxy, SchedulerClient(proxy) as client:
            for case in cases:
                starts.append(time.time())
                outcome_of(client, case)
        recorded = file.read(path)

    calls = []
    for call in recorded:
        case = cases[bisect.bisect(starts, call.started_at) - 1]
        is_shared = any(
            each.case.startswith("info/")
            and (each.method, each.requests) == (call.method, call.requests)
            for each in calls
        )
        # A tokenizer's archive would be a hundred times the size of all the rest.
        is_large = call.method.endswith("/GetTokenizer")
        # The client aborts what it leaves in the background, under a random id.
        is_cleanup = call.method.endswith("/Abort") and case["call"] != "abort"
        if is_shared or is_large or is_cleanup:
            continue
        if call.abandoned:  # The client left at a refusal, perhaps before the engine's status.
            with grpc.insecure_channel(address) as channel:
                call = recording.send(channel, call.method, call.requests)
        calls.append(dataclasses.replace(recording.untimed(call), case=case["name"]))
    return [_under_its_name(engine, call) for call in calls]


def _send_raw(engine, channel, row):
    if (changes := engine.pick(row["sent"])) is None:
        return None
    name = row.get("method", "Generate")
    defaults = engine.pick(table("requests")["defaults"]) if name == "Generate" else {}
    (method,) = (path for path in engine.methods if path.endswith(f"/{name}"))
    fields = _changed(defaults, _repeated(changes, row.get("repeat", 1)))
    request = ParseDict(fields, engine.message_types(method)[0]())
    if (field := id_field(request)) and not changes.keys() & {"request_id", "rid"}:
        setattr(*field, row["name"])
    call = recording.send(channel, method, [request.SerializeToString(deterministic=True)])
    return dataclasses.replace(call, case=row["name"])


def _repeated(value, times):
    if isinstance(value, dict):
        return {key: _repeated(each, times) for key, each in value.items()}
    return value * times if isinstance(value, list) else value


def _changed(defaults, changes):
    if not (isinstance(defaults, dict) and isinstance(changes, dict)):
        return changes
    return defaults | {key: _changed(defaults.get(key), value) for key, value in changes.items()}


def _under_its_name(engine, call):
    """Replaces the random id that the client chose with the name of the case."""
    types = engine.message_types(call.method)
    field = types and id_field(types[0].FromString(call.requests[0]))
    request_id = field and getattr(*field)
    if not request_id or call.method.endswith("/Abort"):
        return call
    return _rewritten(engine, call, lambda text: text.replace(request_id, call.case))


def scrubbed(engine, call):
    """Takes out the host's id, times and paths. Of a package's file, the package's part stays."""

    def replace(path):
        _, is_installed, rest = path[0].partition("/site-packages/")
        return f"<path>/{rest}" if is_installed else "<path>"

    def scrub(text):
        # A client would look for a model's files under its hub name too.
        text = _PATH.sub(replace, text).replace(SMOLLM, "<path>")
        return _BOOT_ID.sub("<host>", _CLOCK.sub("[time]", text))

    trailers = [(key, value) for key, value in call.trailers if key not in _HTTP_HEADERS]
    return _rewritten(engine, dataclasses.replace(call, trailers=trailers), scrub)


def _rewritten(engine, call, change):
    """Passes each string of a call through `change`. An unchanged message keeps its bytes."""

    def rewrite(kind, data):
        message = kind.FromString(data)
        _change_strings(message, change)
        is_same = message == kind.FromString(data)
        return data if is_same else message.SerializeToString(deterministic=True)

    trailers = [(k, change(v) if isinstance(v, str) else v) for k, v in call.trailers]
    call = dataclasses.replace(call, details=change(call.details), trailers=trailers)
    if types := engine.message_types(call.method):
        call.requests = [rewrite(types[0], each) for each in call.requests]
        call.replies = [rewrite(types[1], each) for each in call.replies]
    return call


def _change_strings(message, change):
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, change(value))
        elif isinstance(value, Message):
            _change_strings(value, change)
        elif field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            is_map = field.message_type and field.message_type.GetOptions().map_entry
            for key in list(value) if is_map else range(len(value)):
                if isinstance(value[key], str):
                    value[key] = change(value[key])
                elif isinstance(value[key], Message):
                    _change_strings(value[key], change)
