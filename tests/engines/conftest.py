"""Real engines, one at a time. `make test-engines` runs these tests, and nothing else does.

A test that takes `engine` or `release` runs once for each release whose protocol we speak, or for
those that its `releases` mark names. ENGINES narrows that. With one name there, ENGINE_ADDRESS
gives the tests an engine that `make engine` has started.
"""

import contextlib
import os
import sys
from types import SimpleNamespace

import pytest

from engines.install import fetch_model
from engines.processes import process_group
from engines.releases import RELEASES
from engines.start import MODEL, log_path, start
from sglang_ref_server.config import PROTOCOLS
from tests.support.paths import ROOT

# The oldest runs only on request, since it drops calls on a slow or busy machine.
CHOSEN = os.environ.get("ENGINES", "").split() or [n for n in RELEASES if n != "sglang-0.5.3"]
ADDRESS = os.environ.get("ENGINE_ADDRESS")
SPOKEN = [name for name, release in RELEASES.items() if release.protocol in PROTOCOLS]


def pytest_configure():
    if unknown := [name for name in CHOSEN if name not in RELEASES]:
        raise pytest.UsageError(f"ENGINES names {unknown[0]}, but has only {', '.join(RELEASES)}")
    if ADDRESS and len(CHOSEN) != 1:
        raise pytest.UsageError(
            "ENGINE_ADDRESS needs ENGINES to name the one release that is there"
        )


def pytest_generate_tests(metafunc):
    if "release" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("releases")
        names = mark.args if mark else SPOKEN
        metafunc.parametrize("release", [RELEASES[name] for name in names], ids=names)


def release_of(item):
    return item.callspec.params["release"].name


def turn(item):
    """The checker leaves work running on some engines, and other flags need another process."""
    shared = "engine" in item.fixturenames
    return CHOSEN.index(release_of(item)), not shared, item.path.name == "test_conformance.py"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.path.is_relative_to(ROOT / "tests" / "engines")]
    for item in ours:
        item.add_marker(pytest.mark.interop)
        item.add_marker(pytest.mark.timeout(3600))  # The first test of a release installs it.
    real = [item for item in ours if "release" in item.fixturenames]
    kept = sorted((item for item in real if release_of(item) in CHOSEN), key=turn)
    config.hook.pytest_deselected(items=[item for item in real if item not in kept])
    items[:] = [item for item in items if item not in real] + kept


@pytest.fixture(scope="session")
def installing_ahead(tmp_path_factory):
    """Installs the later releases while the first is tested. A failure shows when it is started."""
    each = 'python=$1; shift; for name; do nice "$python" -m engines "$name" --install-only; done'
    command = ["sh", "-c", each, "sh", sys.executable, *CHOSEN[1:]]
    with process_group(command, tmp_path_factory.mktemp("engines") / "install.log"):
        yield


@pytest.fixture(scope="session")
def start_engine(installing_ahead):
    """Returns the engine that is running, if it was started alike. Otherwise it replaces it."""
    running = {}
    with contextlib.ExitStack() as stack:

        def start_engine(release, *flags, model=MODEL):
            key = release.name, flags, model
            if key not in running or running[key].has_ended():
                running.clear()
                stack.close()
                running[key] = stack.enter_context(start(release, flags, model=model))
            return running[key]

        yield start_engine


@pytest.fixture
def engine(release, start_engine):
    """The release on SmolLM2, with its `name`, `protocol`, `address` and `log`. Tests share it."""
    if ADDRESS:
        log = log_path(release, int(ADDRESS.rpartition(":")[2]))
        return SimpleNamespace(
            name=release.name, protocol=release.protocol, address=ADDRESS, log=log
        )
    return start_engine(release)


@pytest.fixture(scope="session")
def smollm():
    """SmolLM2's folder. Some engines cannot say where their tokenizer is."""
    return str(fetch_model(MODEL))


@pytest.fixture(scope="session")
def oracle(smollm):
    from tests.support.oracle import Oracle

    return Oracle(smollm)
