"""`info`: what a server runs, and how it is."""

import dataclasses
import json
from typing import Any

import click

from sglang_scheduler.cli._server_options import ServerOptions, if_offered, with_server
from sglang_scheduler.cli._terminal import one_line, print_json


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print every field, as JSON.")
@with_server
def info(server: ServerOptions, as_json: bool) -> None:
    """Describe the model and the server. The exit status is 1 if it is unhealthy."""
    with server.connect() as client:
        protocol, health = client.protocol(), client.health()
        model, state = if_offered(client.model_info), if_offered(client.server_info)
    if as_json:
        parts = {"protocol": protocol, "model": model, "server": state, "health": health}
        text = json.dumps(parts, default=dataclasses.asdict)
        print_json(json.loads(text, parse_constant=lambda _: None))  # A setting may be infinite.
    else:
        rows: dict[str, Any] = {"protocol": protocol}
        if model:
            rows["model"] = model.served_model_name or model.model_path
            rows["architecture"] = ", ".join(model.architectures) or model.model_type
            rows["serves"] = "generation" if model.is_generation else "embeddings"
            rows["longest prompt"] = f"{model.max_req_input_len} tokens"
        if state and state.server_type:  # vLLM leaves it empty, along with its state.
            rows["server"] = f"{state.server_type} {state.sglang_version}"
            rows["extensions"] = ", ".join(map(str, state.extensions)) or "none"
            if state.uptime_seconds or state.active_requests:  # A native service tells neither.
                rows["active requests"] = state.active_requests
        rows["health"] = "healthy" if health else f"unhealthy: {health.message}"
        for name, value in rows.items():
            click.echo(f"{name:17}{one_line(value)}")
    if not health:
        raise SystemExit(1)
