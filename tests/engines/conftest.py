"""Real engines, one at a time. `make test-engines` runs these tests, and nothing else does.

A test that takes `engine` or `service` runs once for each service of each release, or for
those that its `services` mark names. ENGINES narrows that. With one name there, ENGINE_ADDRESS
gives the tests an engine that `make engine` has started.
"""

import contextlib
import os
import sys
from types import SimpleNamespace

import pytest

from engines.install import fetch_model
from engines.processes import process_group
from engines.start import MODEL, log_path, start
from tests.engines.services import SERVICES
from tests.support.paths import ROOT

# The oldest runs only on request, since it drops calls on a slow or busy machine.
CHOSEN = os.environ.get("ENGINES", "").split() or [n for n in SERVICES if n != "sglang-0.5.3"]
ADDRESS = os.environ.get("ENGINE_ADDRESS")


def pytest_configure():
    if unknown := [name for name in CHOSEN if name not in SERVICES]:
        raise pytest.UsageError(f"ENGINES names {unknown[0]}, but has only {', '.join(SERVICES)}")
    if ADDRESS and len(CHOSEN) != 1:
        raise pytest.UsageError(
            "ENGINE_ADDRESS needs ENGINES to name the one service that is there"
        )


def pytest_generate_tests(metafunc):
    if "service" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("services")
        names = mark.args if mark else list(SERVICES)
        metafunc.parametrize("service", [SERVICES[name] for name in names], ids=names)


def service_of(item):
    return item.callspec.params["service"].name


def turn(item):
    """The checker leaves work running on some engines, and other flags need another process."""
    shared = "engine" in item.fixturenames
    return CHOSEN.index(service_of(item)), not shared, item.path.name == "test_conformance.py"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.path.is_relative_to(ROOT / "tests" / "engines")]
    for item in ours:
        item.add_marker(pytest.mark.interop)
        item.add_marker(pytest.mark.timeout(3600))  # The first test of a release installs it.
    real = [item for item in ours if "service" in item.fixturenames]
    kept = sorted((item for item in real if service_of(item) in CHOSEN), key=turn)
    config.hook.pytest_deselected(items=[item for item in real if item not in kept])
    items[:] = [item for item in items if item not in real] + kept


@pytest.fixture(scope="session")
def installing_ahead(tmp_path_factory):
    """Installs the later releases while the first is tested. A failure shows when it is started."""
    each = 'python=$1; shift; for name; do nice "$python" -m engines "$name" --install-only; done'
    releases = list(dict.fromkeys(SERVICES[name].release.name for name in CHOSEN))
    command = ["sh", "-c", each, "sh", sys.executable, *releases[1:]]
    with process_group(command, tmp_path_factory.mktemp("engines") / "install.log"):
        yield


@pytest.fixture(scope="session")
def start_engine(installing_ahead):
    """Returns the engine that is running, if it was started alike. Otherwise it replaces it."""
    running = {}
    with contextlib.ExitStack() as stack:

        def start_engine(service, *flags, model=MODEL):
            key = service.name, flags, model
            if key not in running or running[key].has_ended():
                running.clear()
                stack.close()
                flags = *service.flags, *flags
                starting = start(service.release, flags, protocol=service.protocol, model=model)
                running[key] = stack.enter_context(starting)
            return running[key]

        yield start_engine


@pytest.fixture
def engine(service, start_engine):
    """The service on SmolLM2, which tests share. It has its release's `name`, and a `log`.

    Its `address` is HOST:PORT for gRPC, and a URL for HTTP.
    """
    if ADDRESS:
        log = log_path(service.release, int(ADDRESS.rpartition(":")[2]))
        return SimpleNamespace(
            name=service.release.name, protocol=service.protocol, address=ADDRESS, log=log
        )
    return start_engine(service)


@pytest.fixture(scope="session")
def smollm():
    """SmolLM2's folder. Some engines cannot say where their tokenizer is."""
    return str(fetch_model(MODEL))


@pytest.fixture(scope="session")
def oracle(smollm):
    from tests.support.oracle import Oracle

    return Oracle(smollm)
