"""Properties are seeded and quick. With FUZZ_SECONDS, each file runs that long on fresh seeds.

A test needs only `@given`. Its `max_examples` is the size of the quick run, and of each round of
a long one, and sets its share of the time. FUZZ_SEED repeats the round that a failure names.
"""

import collections
import os
import secrets
import time
from pathlib import Path

import hypothesis
import pytest

SECONDS = float(os.environ.get("FUZZ_SECONDS") or 0)
SEED = os.environ.get("FUZZ_SEED")
EXAMPLES = pytest.StashKey[collections.Counter]()

hypothesis.settings.register_profile(
    "fuzz",
    derandomize=True,
    database=None,
    deadline=None,
    print_blob=True,
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("fuzz")


def is_property(item):
    return hypothesis.is_hypothesis_test(getattr(item, "obj", None))


def size(item):
    return item.obj._hypothesis_internal_use_settings.max_examples


def pytest_collection_modifyitems(items):
    for item in items:
        if SECONDS and item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(0), append=False)


def seeds(item):
    """A seed for each round, until the test's share of its file's time is over."""
    if SEED:
        yield int(SEED)
        return
    peers = [peer for peer in item.session.items if peer.path == item.path and is_property(peer)]
    deadline = time.monotonic() + SECONDS * size(item) / sum(map(size, peers))
    yield secrets.randbits(48)
    while time.monotonic() < deadline:
        yield secrets.randbits(48)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (SECONDS or SEED) or not is_property(pyfuncitem):
        return None
    test, inner = pyfuncitem.obj, pyfuncitem.obj.hypothesis.inner_test
    examples = pyfuncitem.config.stash.setdefault(EXAMPLES, collections.Counter())
    fixtures = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}

    def counted(*args, **kwargs):
        examples[pyfuncitem.path.name] += 1
        return inner(*args, **kwargs)

    test.hypothesis.inner_test = counted
    try:
        for seed in seeds(pyfuncitem):
            hypothesis.seed(seed)(test)(**fixtures)
    except BaseException:
        command = f"FUZZ_SEED={seed} .venv/bin/pytest '{pyfuncitem.nodeid}'"
        pyfuncitem.add_report_section("call", "command that repeats it", command)
        raise
    finally:
        test.hypothesis.inner_test = inner
    return True


def pytest_terminal_summary(terminalreporter, config):
    for name, count in config.stash.get(EXAMPLES, {}).items():
        terminalreporter.write_line(f"{name}: {count:,} examples")
