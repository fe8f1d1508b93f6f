"""`check`, as the command and as single checks."""

import contextlib

from click.testing import CliRunner

from sglang_scheduler import SchedulerClient
from sglang_scheduler._conformance import runner
from sglang_scheduler._conformance.adapters.registry import ADAPTERS
from sglang_scheduler._conformance.target import Settings, Target
from sglang_scheduler._transport import Endpoint
from sglang_scheduler.cli import main

CHECKS = {each.name: each for each in runner.all_checks()}
# The smg family has nothing for these to check.
NATIVE_ONLY = {
    name for name in CHECKS if name.startswith(("text/", "batch/", "stream/cumulative-"))
}
EVERYTHING = ("--tolerance", "0.001", "--flush-cache", "--risky")


def check(address, *arguments):
    arguments = ["check", "--target", address, *map(str, arguments)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def marked(result, mark):
    """The names of the checks whose lines begin with `mark`."""
    lines = [line.split() for line in result.stdout.splitlines() if line.startswith(f"{mark} ")]
    return {words[1].removesuffix(":") for words in lines}


@contextlib.contextmanager
def target_at(address, protocol="sglang", **settings):
    endpoint = Endpoint(address, False, None, 0)
    with SchedulerClient(address, protocol=protocol, max_retries=0) as client:
        target = Target(endpoint, ADAPTERS[protocol], Settings(**settings), client.tokenizer)
        with contextlib.closing(target):
            yield target


def run_one(name, address, **settings):
    with target_at(address, **settings) as target:
        return runner.run(CHECKS[name], target)
