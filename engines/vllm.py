"""The ways to serve with vLLM."""

import json

from .launch import HOST, SHIMS, Launch, Setting, package, program
from .vllm_kernels import LIBRARY

_CONTEXT = "--max-model-len=1024"
_FLAGS = (
    *("--dtype=float32", "--enforce-eager", "--max-num-seqs=32"),
    *("--kv-cache-memory-bytes=1073741824", "--block-size=32"),
    "--distributed-executor-backend=uni",
)


def smg_grpc(setting: Setting) -> Launch:
    """The service VllmEngine, from smg-grpc-servicer."""
    # The script's own first line names the folder that it was installed in, which may have moved.
    script = program(setting.home, "python"), program(setting.home, "vllm")
    server = *script, "serve", setting.model, "--grpc"
    address = f"--host={HOST}", f"--port={setting.port}"
    # By default the servicer has KV events published on every interface.
    endpoint = f"ipc://{setting.scratch}/kv-events"
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
    flags = *address, f"--kv-events-config={json.dumps(events)}", _CONTEXT, *_FLAGS, *setting.flags
    # The default warm-up would keep a CPU busy for minutes after the port has opened.
    environment = _environment(setting) | {"SMG_VLLM_SERVICER_WARMUP": "off"}
    return Launch([*server, *flags], environment, fatal="EngineDeadError")


def native(setting: Setting) -> Launch:
    """The services vllm.Inference and vllm.Control, with HTTP on the next port."""
    server = str(package(setting.home, "vllm") / "vllm-rs"), "serve", setting.model
    address = f"--host={HOST}", f"--grpc-port={setting.port}", f"--port={setting.port + 1}"
    python = f"--python={program(setting.home, 'python')}"
    # The Rust front end hands what follows "--" to the Python engine.
    command = [*server, *address, python, _CONTEXT, "--", *_FLAGS, *setting.flags]
    return Launch(command, _environment(setting), fatal="EngineDeadError")


def _environment(setting: Setting) -> dict[str, str]:
    return {
        "PYTHONPATH": str(SHIMS / "vllm"),
        "CPU_PLATFORM_KERNELS": str(setting.home / LIBRARY),
        "VLLM_NO_USAGE_STATS": "1",
        # Otherwise it finds its own address by connecting to a public one.
        "VLLM_HOST_IP": HOST,
        "VLLM_LOOPBACK_IP": HOST,
        "VLLM_CACHE_ROOT": str(setting.home / "cache"),
        "VLLM_CONFIG_ROOT": str(setting.home / "cache"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # This keeps the worker inside the engine core's process.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
