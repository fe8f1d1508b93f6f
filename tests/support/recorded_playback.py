"""Plays an engine's recording to the Python client, through the server of `--replay`."""

import contextlib

from sglang_scheduler import AdminClient
from tests.support.outcomes import outcome_of
from tests.support.recorded_differences import differences
from tests.support.replaying import replay


def surprises(engine, connect, start=replay):
    """Makes each case's call, and returns by case how the outcome differs from the expected one."""
    found = {}
    with start(engine.path) as server, contextlib.closing(connect(server.address)) as client:
        for case in engine.cases():
            outcome, expected = outcome_of(client, case), case["outcome"]
            outcome.get("events", []).sort(key=lambda event: event[0])
            unstated = [name for name in ("cached_tokens", "message") if name not in str(expected)]
            found[case["name"]] = list(differences(expected, outcome, unstated))
        # A call that was never recorded is UNIMPLEMENTED, which could pass for a client's refusal.
        with AdminClient(server.address) as admin:
            messages = [call.message for call in admin.journal.read()]
        found["unrecorded"] = [each for each in messages if "recording has no call" in each]
    assert len(found) > 1, f"{engine.name} has no cases"
    return {name: lines for name, lines in found.items() if lines}
