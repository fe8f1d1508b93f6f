"""Each check fails on a server that is broken in its way, and rounding fails none."""

import random

import pytest

from tests.client.conformance.native_tamperings import NATIVE_TAMPERINGS
from tests.client.conformance.proxy import ROOMY, at, each, proxy, put, replies
from tests.client.conformance.running import CHECKS, NATIVE_ONLY, check, marked, run_one
from tests.client.conformance.tamperings import TAMPERINGS

pytestmark = pytest.mark.thorough


def test_every_check_has_a_tampering():
    assert list(TAMPERINGS) == [name for name in CHECKS if name not in NATIVE_ONLY]
    assert {name for _, name, _ in NATIVE_TAMPERINGS} >= NATIVE_ONLY
    assert len(CHECKS) >= 60


@pytest.mark.parametrize("name", TAMPERINGS)
def test_a_check_finds_its_fault_at_the_default_tolerance(name, request):
    server = request.getfixturevalue("embedder" if name.startswith("embed/") else "sim")
    options = [] if name.startswith("transport/") else ROOMY
    settings = {"flush_cache": True, "slow": True, "ping_interval_s": 1, "settle_s": 1}
    with proxy(server.address, TAMPERINGS[name], options) as address:
        result = run_one(name, address, **settings)
    assert result.outcome == "failed", result.message
    assert "\n  expected: " in result.message
    assert "\n  actual:   " in result.message


@pytest.mark.parametrize(("protocol", "name", "tampering"), NATIVE_TAMPERINGS)
def test_a_check_finds_a_native_services_fault(protocol, name, tampering, native):
    server = native[protocol]
    with proxy(server.address, tampering) as address:
        result = run_one(name, address, protocol=protocol, settle_s=1)
    assert result.outcome == "failed", result.message
    assert "\n  expected: " in result.message
    with proxy(server.address) as address:
        assert run_one(name, address, protocol=protocol).outcome == "passed"


def test_the_proxy_alone_fails_nothing(sim, embedder):
    for server in (sim, embedder):
        with proxy(server.address) as address:
            result = check(address, "--flush-cache")
        assert result.exit_code == 0, result.output


def test_noise_of_bfloat16s_size_fails_nothing(sim):
    noise = random.Random(0)

    def blur(logprobs):
        # One shift for a whole message, so that rows stay sorted and agree with their tokens.
        by = noise.uniform(0, 0.2)
        shift = each(lambda value: value - by)
        put(token_logprobs=shift)(logprobs)
        at("top_logprobs", put(values=shift))(logprobs)

    tampering = replies(
        "Generate", at("complete.output_logprobs", blur), lambda c: not c.request.stream
    )
    topics = [f"--only={topic}" for topic in ("stream", "logprobs", "scoring", "sampling", "cache")]
    with proxy(sim.address, tampering) as address:
        assert marked(check(address, *topics), "FAIL") == set()
        assert marked(check(address, "--only=cache", "--only=stream", "--tolerance=0.0001"), "FAIL")


@pytest.mark.parametrize(("gap", "outcome"), [(0.125, "passed"), (2, "failed")])
def test_only_a_near_tie_may_fall_the_other_way(sim, gap, outcome):
    def tampering(call):
        for reply in call.forward():
            if call.method == "Generate":
                row = reply.complete.output_logprobs.top_logprobs[1]
                row.values[1:] = [row.values[0] - gap] * 4
                if call.memory.setdefault("first", call) is not call:
                    reply.complete.output_ids[1:] = [row.token_ids[1], 1, 2]
            yield reply

    with proxy(sim.address, tampering) as address:
        assert run_one("cache/hit-changes-nothing", address).outcome == outcome
