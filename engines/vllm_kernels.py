"""Compiles, from vLLM's source package, the few CPU kernels that Llama and BERT models need.

The wheel has only CUDA's. Without oneDNN's operations, vLLM falls back on torch's linear layer.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from .launch import package, program
from .processes import PYTHON_VERSION, UV, failure, process_group, run

LIBRARY = Path("kernels", "kernels.so")

_HEAD_SIZES = [32, 64]  # MiniLM's and SmolLM2's. Each size adds to the time of compiling.
_UNITS = {
    "attention": ("cpu_attn", "cpu_isa", "utils"),
    "layers": (
        *("block_table", "input_batch", "sampling_kernels"),
        *("activation", "layernorm", "pos_encoding"),
    ),
}
_OPERATIONS = {
    *("apply_logit_bias_cpu", "gumbel_sample_cpu", "init_cpu_memory_env"),
    *("silu_and_mul", "rms_norm", "fused_add_rms_norm", "rotary_embedding"),
    *("get_scheduler_metadata", "cpu_attn_reshape_and_cache", "cpu_attention_with_kv_cache"),
    "compute_slot_mapping_kernel_impl",
}
_FLAGS = (
    *("-std=c++20", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-w", "-DTORCH_EXTENSION_NAME=_C"),
    *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DVLLM_STANDALONE_CPU_MRV2"),
)


def build(home: Path) -> None:
    folder, log = home / LIBRARY.parent, home / "install.log"
    folder.mkdir()
    source, python, torch = (
        _fetch_source(home, log),
        program(home, "python"),
        package(home, "torch"),
    )

    generator = (source / "cpu" / "generate_cpu_attn_dispatch.py").read_text()
    generator = re.sub(r"(?m)^(HEAD_DIMS_32 = ).*", rf"\1{_HEAD_SIZES}", generator)
    (folder / "dispatch.py").write_text(re.sub(r"(?m)^(HEAD_DIMS_16 = ).*", r"\1[]", generator))
    run(python, folder / "dispatch.py", log=log)

    # Files are compiled together, since most of the time goes on torch's headers.
    for unit, names in _UNITS.items():
        (folder / f"{unit}.cpp").write_text("".join(f'#include "{name}.cpp"\n' for name in names))
    (folder / "bindings.cpp").write_text(_bindings(source / "cpu"))

    ask = "import sysconfig; print(sysconfig.get_path('include'))"
    headers = (
        *(folder, source, source / "cpu", torch / "include"),
        torch / "include" / "torch" / "csrc" / "api" / "include",
        subprocess.check_output([python, "-c", ask], text=True).strip(),
    )
    compiler = "g++", *_FLAGS, *(f"-I{path}" for path in headers)
    for unit in (*_UNITS, "bindings"):
        level = "-O2" if unit in _UNITS else "-O0"
        run(*compiler, level, "-c", folder / f"{unit}.cpp", "-o", folder / f"{unit}.o", log=log)
    libraries = f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"
    objects = sorted(folder.glob("*.o"))
    run("g++", "-shared", "-fopenmp", *objects, *libraries, "-o", home / LIBRARY, log=log)


def _fetch_source(home: Path, log: Path) -> Path:
    """Return the C++ sources of the installed version.

    pip cannot fetch a source package without running its build script. This one has nothing to
    run it with, so it fails there and leaves the source unpacked.
    """
    version = package(home, "vllm-*.dist-info").stem.removeprefix("vllm-")
    scratch = home / "download"
    scratch.mkdir()
    pip = *UV, "tool", "run", "--python", PYTHON_VERSION, "pip==23.2.1"
    options = "--no-deps", "--no-binary=vllm", "--no-build-isolation", "--no-clean"
    command = *pip, "download", *options, f"--dest={scratch}", f"vllm=={version}"
    with process_group(command, log, os.environ | {"TMPDIR": str(scratch)}) as process:
        process.wait()
    unpacked = next(scratch.glob("pip-download*/vllm*/csrc"), None)
    if unpacked is None:
        raise failure("pip did not fetch vLLM's source", log)
    source = unpacked.rename(home / "csrc")
    shutil.rmtree(scratch)
    return source


def _bindings(source: Path) -> str:
    """Pick vLLM's own declarations and registrations of the operations that are compiled."""
    text = (source / "torch_bindings.cpp").read_text()
    runner_heads, runner_body = re.findall(r"(?s)#ifdef VLLM_STANDALONE_CPU_MRV2(.*?)#endif", text)
    statements = re.findall(r'(?s)\n\s*(ops\.(?:def|impl)\([^"]*"(\w+).*?\);)(?=\n)', text)
    body = "\n".join(statement for statement, name in statements if name in _OPERATIONS)
    declarations = re.sub(r"//.*", "", text + (source / "ops.h").read_text())
    heads = [
        re.findall(rf"(?m)^\w[\w:<>,\s]*?\s{function}\([^;]*;", declarations)[0]
        for function in sorted(set(re.findall(r"&(\w+)\);", body)))
    ]
    lines = (
        "#include <ATen/core/Tensor.h>",
        "#include <torch/library.h>",
        "namespace torch { using at::Tensor; using c10::kCPU; }",
        *heads,
        f"namespace cpu_utils {{{runner_heads}}}",
        f"TORCH_LIBRARY(_C, ops) {{\n{body}{runner_body}\n}}\n",
    )
    return "\n".join(lines)
