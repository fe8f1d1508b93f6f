"""The ways to serve with SGLang."""

import dataclasses
import json

from .launch import HOST, SHIMS, Launch, Setting, package, program

_FLAGS = (
    *("--device=cpu", "--dtype=float32", "--disable-overlap-schedule"),
    *("--attention-backend=torch_native", "--sampling-backend=pytorch"),
    *("--max-total-tokens=16384", "--context-length=2048"),
    "--sleep-on-idle",  # Otherwise an idle scheduler spins a core.
)


def grpc_server(setting: Setting) -> Launch:
    """The scheduler's service, while it was a program of its own. It has no warm-up."""
    flags = f"--port={setting.port}", "--disable-cuda-graph"
    launch = _launch(setting, *flags, module="sglang.srt.entrypoints.grpc_server")
    return dataclasses.replace(launch, ready="")


def grpc_mode(setting: Setting) -> Launch:
    """The scheduler's service, while it was part of SGLang."""
    return _launch(setting, f"--port={setting.port}", "--grpc-mode", "--disable-cuda-graph")


def smg_grpc_mode(setting: Setting) -> Launch:
    """The scheduler's service from smg-grpc-servicer, which takes the next port for HTTP."""
    flags = f"--port={setting.port}", "--smg-grpc-mode", "--disable-cuda-graph"
    # The default warm-up is 44,000 tokens.
    return _launch(setting, *flags, SMG_SGLANG_SERVICER_WARMUP="off")


def rust_server(setting: Setting) -> Launch:
    """The service sglang.api.v1, with HTTP on the next port."""
    ports = f"--grpc-port={setting.port}", f"--port={setting.port + 1}"
    graphs = "--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"
    return _launch(setting, *ports, *graphs, SGLANG_RUST_SERVER="1")


def http_server(setting: Setting) -> Launch:
    """The HTTP API, from the Python server that SGLang starts by default."""
    graphs = "--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"
    return _launch(setting, f"--port={setting.port}", *graphs)


def _launch(
    setting: Setting, *flags: str, module: str = "sglang.launch_server", **variables: str
) -> Launch:
    model = f"--model-path={setting.model_folder}"
    environment = {
        "PYTHONPATH": str(SHIMS / "sglang"),
        "SGLANG_USE_CPU_ENGINE": "1",
        # Otherwise it finds its own address by connecting to a public one.
        "SGLANG_HOST_IP": HOST,
        # Otherwise torch's store listens on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (setting.scratch / "store").as_uri(),
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(_other_models(setting)),
    }
    arguments = ["-m", module, model, f"--host={HOST}", *_FLAGS, *flags, *setting.flags]
    command = [str(program(setting.home, "python")), *arguments]
    return Launch(
        command, environment | variables, ready="fired up", fatal="Scheduler hit an exception"
    )


def _other_models(setting: Setting) -> list[str]:
    """The modules that need not be imported. SGLang has some 200, and each slows the start."""
    config = json.loads((setting.model_folder / "config.json").read_bytes())
    classes = [f"\nclass {name}(".encode() for name in config.get("architectures") or ()]
    modules = list((package(setting.home, "sglang") / "srt" / "models").glob("*.py"))
    needed = [path for path in modules if any(name in path.read_bytes() for name in classes)]
    return [path.stem for path in modules if needed and path not in needed]
