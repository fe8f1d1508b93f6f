"""vllm-router and Dynamo on loopback, in an environment of their own."""

import contextlib
import ipaddress
import socket
import subprocess
import sys

import openai
import psutil
import zmq

from tests.support.gateway import openai_client, url
from tests.support.installing import UV, run
from tests.support.servers import eventually

HOST = "127.0.0.1"
PROGRAMS = ("vllm-router==0.1.17", "ai-dynamo==1.6.1", "ai-dynamo-runtime==1.6.1")
# The programs ask for much more, but import only these.
LIBRARIES = """aiohttp==3.14.5 fastapi==0.168.4 msgspec==0.23.0 orjson==3.13.0 packaging==26.4
    prometheus-client==0.27.0 pydantic==2.13.5 pyyaml==6.0.5 pyzmq==27.3.0 requests==2.34.2
    setproctitle==1.3.8 typing-extensions==4.16.0 uvicorn==0.58.0 uvloop==0.24.0"""
OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true"}
DYNAMO_HOSTS = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")


def install(folder):
    run(UV, "venv", "--quiet", "--python", sys.executable, folder)
    add = [UV, "pip", "install", "--quiet", "--python", folder / "bin" / "python"]
    run(*add, "--no-deps", *PROGRAMS)
    run(*add, *LIBRARIES.split())
    return folder / "bin"


@contextlib.contextmanager
def vllm_router(programs, worker, home):
    port, metrics_port = _free_ports(2)
    command = [programs / "vllm-router", "--worker-urls", url(worker), "--log-level", "warning"]
    command += ["--host", HOST, "--port", port, "--worker-startup-check-interval", "1"]
    command += ["--prometheus-host", HOST, "--prometheus-port", metrics_port]
    settings = {"VLLM_ROUTER_MODEL": worker.deployment.tokenizer_path}
    with _running([command], settings, home, port) as started:
        yield started


@contextlib.contextmanager
def dynamo(programs, worker, home):
    """Without a broker, the sidecar would publish its events on every interface."""
    with zmq.Context() as context, context.socket(zmq.XSUB) as sub, context.socket(zmq.XPUB) as pub:
        xsub, xpub = (f"tcp://{HOST}:{s.bind_to_random_port(f'tcp://{HOST}')}" for s in (sub, pub))
        settings = {
            **{f"DYN_{name}_HOST": HOST for name in DYNAMO_HOSTS},
            "DYN_ZMQ_BROKER_URL": f"xsub={xsub};xpub={xpub}",
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(home / "discovery"),
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "zmq",
            "DYN_LOG": "warn",
        }
        python, (port,) = [programs / "python", "-m"], _free_ports(1)
        sidecar = [*python, "dynamo.vllm.sidecar", "--grpc-endpoint", worker.address]
        frontend = [*python, "dynamo.frontend", "--http-host", HOST, "--http-port", port]
        with _running([sidecar, frontend], settings, home, port) as started:
            yield started


def addresses(processes):
    """Both ends of every socket that these processes and their children have."""
    family = [psutil.Process(each.pid) for each in processes]
    family += [child for each in family for child in each.children(recursive=True)]
    sockets = [one for each in family for one in each.net_connections("inet")]
    found = {
        ipaddress.ip_address(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end
    }
    return {getattr(each, "ipv4_mapped", None) or each for each in found}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [str(probe.getsockname()[1]) for probe in probes]


@contextlib.contextmanager
def _running(commands, settings, home, port):
    """Yields an OpenAI client and the processes, once a model is listed."""
    environment = {**OFFLINE, **settings, "HOME": str(home)}  # No proxy or key of ours gets in.
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].kill)
        client = stack.enter_context(openai_client(f"http://{HOST}:{port}/v1"))

        def has_model():
            assert all(each.poll() is None for each in processes), "the gateway has ended"
            with contextlib.suppress(openai.APIError):
                return client.models.list().data

        eventually(has_model, 120)
        yield client, processes
