"""Builds the kernels with AddressSanitizer, and runs kernel_properties.py on them."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "python/server/sglang_ref_server/model/ops/native/kernels"
FLAGS = "-std=gnu11 -O1 -g1 -ffp-contract=off -fno-math-errno -fsanitize=address -shared -fPIC"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    def locate(name):
        return subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()

    # The second lets the sanitizer find the C++ runtime's throw, which torch uses.
    runtimes = [locate("libasan.so"), locate("libstdc++.so.6")]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("the C compiler has no libasan.so")
    library = tmp_path_factory.mktemp("asan") / "kernels.so"
    headers, sources = f"-I{sysconfig.get_path('include')}", sorted(SOURCES.glob("*.c"))
    subprocess.check_call(
        ["cc", *FLAGS.split(), headers, *sources, "-o", library, "-lm", "-pthread"]
    )
    env = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}

    def run(*arguments):
        command = [sys.executable, HERE / "sanitized.py", library, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def test_the_sanitizer_sees_a_kernel_overrun_a_buffer(sanitized):
    assert "AddressSanitizer: heap-buffer-overflow" in sanitized().stderr


def test_the_kernels_stay_within_their_buffers(sanitized, capsys):
    # With pytest's capture of descriptors, the sanitizer's report would die with the process.
    done = sanitized(HERE / "kernel_properties.py", "-q", "--capture=sys", "--assert=plain")
    hint = "\nTo repeat a round, run test_kernels.py with its FUZZ_SEED."
    assert done.returncode == 0, done.stdout + done.stderr + hint
    with capsys.disabled():
        print(*(f"\n{line}" for line in done.stdout.splitlines() if line.endswith(" examples")))
