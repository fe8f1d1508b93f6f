import pytest
from click.testing import CliRunner

from sglang_scheduler import SchedulerClient
from sglang_scheduler.cli import main


@pytest.fixture(autouse=True)
def target_is_tiny(tiny, monkeypatch):
    monkeypatch.setenv("SGLANG_SCHEDULER_TARGET", tiny.address)


@pytest.fixture(scope="session")
def client(tiny):
    with SchedulerClient(tiny.address) as client:
        yield client


@pytest.fixture
def run():
    """Runs the command in this process, and checks its exit status."""

    def run(*arguments, input=None, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
