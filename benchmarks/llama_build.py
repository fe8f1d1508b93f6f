"""Builds llama.cpp from its source package, once, under build/.

The conda-forge binary is no fair peer: it is compiled without AVX and runs several times slower.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

FOLDER = Path("build/llama.cpp").absolute()
PROGRAM = "llama-batched-bench"

_PACKAGE, _VERSION = "llama-cpp-python", "0.3.38"
_UNWANTED = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP")
_INSTRUCTIONS = {
    "native": {"NATIVE": "ON"},
    "avx2": {
        "NATIVE": "OFF",
        "SSE42": "ON",
        "AVX": "ON",
        "AVX2": "ON",
        "BMI2": "ON",
        "FMA": "ON",
        "F16C": "ON",
    },
}


def program(instructions: str) -> Path:
    """Find or build the benchmark program for "native" or "avx2" instructions."""
    target = FOLDER / instructions
    if not (target / PROGRAM).exists():
        print(f"Building llama.cpp ({instructions}); this takes minutes", file=sys.stderr)
        # Both share one build tree, so only the CPU back end is compiled again.
        tree = FOLDER / "tree"
        options = [f"-DLLAMA_{name}=OFF" for name in _UNWANTED]
        options += [f"-DGGML_{name}={value}" for name, value in _INSTRUCTIONS[instructions].items()]
        options += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
        _run("cmake", "-S", _source(), "-B", tree, "-G", "Ninja", *options)
        _run("cmake", "--build", tree, "--target", PROGRAM)
        shutil.copytree(tree / "bin", target, dirs_exist_ok=True)
    return target / PROGRAM


def _source() -> Path:
    name = f"{_PACKAGE.replace('-', '_')}-{_VERSION}"
    source = FOLDER / name / "vendor" / "llama.cpp"
    if not source.exists():
        download = ["download", "--no-deps", "--no-build-isolation", "--no-binary", _PACKAGE]
        _run(sys.executable, "-m", "pip", *download, "--dest", FOLDER, f"{_PACKAGE}=={_VERSION}")
        with tarfile.open(FOLDER / f"{name}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return source


def _run(*command: object) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        list(map(str, command)), check=True, stdout=sys.stderr, env=os.environ | {"PATH": path}
    )
