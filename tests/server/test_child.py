import asyncio
import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from sglang_ref_server.backend import InputError
from sglang_ref_server.child import Child
from sglang_ref_server.worker import executors
from tests.support.workers import in_event_loop, until

PID = "__import__('os').getpid()"


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_one_process_answers_every_call_and_ends_with_its_owner():
    child = Child(eval)
    pid = child(PID)
    assert child("print('noise', flush=True) or 6 * 7") == 42
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        child("1 / 0")
    assert child(PID) == pid != os.getpid()
    del child
    assert not is_alive(pid)


@in_event_loop
async def test_the_process_is_killed_when_its_caller_leaves(tmp_path):
    child, began = Child(eval), tmp_path / "began"
    pid, endless = child(PID), f"open({str(began)!r}, 'w'), sum(range(10**18))"
    task = asyncio.create_task(executors.run_apart(partial(child, endless)))
    await until(began.exists)
    task.cancel()
    await until(lambda: not is_alive(pid))
    assert child("1") == 1


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("bytearray(1 << 28)", MemoryError),
        ("__import__('os').abort()", MemoryError),
        (
            f"__import__('signal').setitimer({signal.ITIMER_PROF}, 0.01), sum(range(9**18))",
            InputError,
        ),
    ],
)
def test_running_out_of_memory_or_time_fails_only_that_call(code, error):
    child = Child(eval, memory_bytes=1 << 26)
    with pytest.raises(error):
        child(code)
    assert child(f"__import__('signal').getitimer({signal.ITIMER_PROF})[0]") == pytest.approx(
        60, 0.1
    )


def test_a_busy_process_ends_when_the_server_is_killed():
    """The process inherits standard error, which therefore ends only when both have gone."""
    busy = "print('busy', flush=True), __import__('time').sleep(3600)"
    program = f"from sglang_ref_server.child import Child; Child(eval)({busy!r})"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as server:
        assert server.stderr.readline() == b"busy\n"
        server.kill()
        assert server.stderr.read() == b""
