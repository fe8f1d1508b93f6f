"""Plays an engine's recording to the Python client."""

from tests.support import recording
from tests.support.outcomes import outcome_of
from tests.support.recorded_differences import differences
from tests.support.recorded_engines import id_field


def surprises(engine, connect):
    """Makes each case's call, and returns by case how the outcome differs from the expected one."""
    calls, case, found = engine.recorded(), None, {}

    def answer(method, requests):
        for call in calls:
            is_in_reach = call.case == case["name"] or call.case.startswith("info/")
            if is_in_reach and call.method == method and _are_alike(engine, call, requests):
                return call
        # UNIMPLEMENTED would pass for a client's own refusal. Only the tokenizer is left out.
        status = "UNIMPLEMENTED" if method.endswith("/GetTokenizer") else "UNKNOWN"
        return recording.Call(method, requests, status=status, details="not recorded")

    with recording.serving(answer) as address:
        client = connect(address)
        for case in engine.cases():
            outcome, expected = outcome_of(client, case), case["outcome"]
            outcome.get("events", []).sort(key=lambda event: event[0])
            unstated = [name for name in ("cached_tokens", "message") if name not in str(expected)]
            found[case["name"]] = list(differences(expected, outcome, unstated))
    assert found, f"{engine.name} has no cases"
    return {name: lines for name, lines in found.items() if lines}


def _are_alike(engine, call, requests):
    if (types := engine.message_types(call.method)) is None:
        return call.requests == requests
    messages = [types[0].FromString(each[0]) for each in (call.requests, requests)]
    for message in messages:
        if field := id_field(message):
            setattr(*field, "")
    return messages[0] == messages[1]
