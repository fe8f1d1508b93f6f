"""No check passes on a server that is dead, or that dies during the check."""

import contextlib
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from sglang_scheduler._conformance import runner
from sglang_scheduler._conformance.verdicts import Skipped
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.client.conformance.proxy import Refusal, proxy
from tests.client.conformance.running import CHECKS, target_at

pytestmark = pytest.mark.thorough

SETTINGS = {"flush_cache": True, "risky": True, "settle_s": 0.05}


def with_status(code):
    def answer(call):
        raise Refusal(code, "the engine is dead")

    return answer


def with_a_message(call):
    reply = pb.EmbedResponse if call.method == "Embed" else pb.GenerateResponse
    return [reply(error={"message": "the engine is dead"})]


def outcomes_of_dying(address, names, answer, methods=None, survived=0):
    """The outcome of each check that met the death, which comes after `survived` of its calls."""
    life, outcomes = SimpleNamespace(calls=float("inf")), {}

    def tampering(call):
        if methods is None or call.method in methods:
            life.calls -= 1
            if life.calls < 0:
                return answer(call)
        return call.forward()

    with proxy(address, tampering) as address, target_at(address, **SETTINGS) as target:
        # What the target learned while the server lived must not carry a check.
        with contextlib.suppress(Skipped):
            assert target.model and target.tokenizer
        for name in names:
            life.calls = survived
            result = runner.run(CHECKS[name], target)
            if life.calls < 0:
                outcomes[name] = result.outcome
    return outcomes


def test_every_check_fails_where_nothing_listens(nobody):
    with target_at(nobody, **SETTINGS) as target:
        results = [runner.run(each, target, known_failures=CHECKS) for each in CHECKS.values()]
    assert {result.outcome for result in results} == {"failed"}
    assert all("the server after this check" in result.message for result in results)


def test_every_check_fails_if_the_server_dies_at_its_first_call(sim, embedder):
    for server in (sim, embedder):
        outcomes = outcomes_of_dying(server.address, CHECKS, with_status(StatusCode.UNAVAILABLE))
        assert outcomes == dict.fromkeys(CHECKS, "failed")


@pytest.mark.parametrize(
    ("answer", "survived"),
    [
        (with_status(StatusCode.UNAVAILABLE), 0),
        (with_a_message, 0),
        (with_status(StatusCode.INTERNAL), 1),
    ],
    ids=["unavailable", "message", "internal at the second request"],
)
def test_a_check_fails_if_the_engine_dies_behind_a_server_that_lives(
    sim, embedder, answer, survived
):
    outcomes = {}
    for server in (sim, embedder):
        names = [name for name in CHECKS if name.startswith("embed/") == (server is embedder)]
        methods = ("Generate", "Embed")
        outcomes |= outcomes_of_dying(server.address, names, answer, methods, survived)
    assert len(outcomes) > (40 if survived else 110)
    assert {name for name, outcome in outcomes.items() if outcome != "failed"} == set()
