"""`info`: what a server runs, and how it is."""

import dataclasses
import json
from typing import Any

import click

from sglang_scheduler.cli._server import Server, with_server
from sglang_scheduler.cli._terminal import one_line, print_json


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print every field, as JSON.")
@with_server
def info(server: Server, as_json: bool) -> None:
    """Describe the model and the server. The exit status is 1 if it is unhealthy."""
    with server.connect() as client:
        model, state, health = client.model_info(), client.server_info(), client.health()
    if as_json:
        parts: dict[str, Any] = {"model": model, "server": state, "health": health}
        text = json.dumps(parts, default=dataclasses.asdict)
        print_json(json.loads(text, parse_constant=lambda _: None))  # A setting may be infinite.
    else:
        rows = {
            "model": model.served_model_name or model.model_path,
            "architecture": ", ".join(model.architectures) or model.model_type,
            "serves": "generation" if model.is_generation else "embeddings",
            "longest prompt": f"{model.max_req_input_len} tokens",
            "server": f"{state.server_type} {state.sglang_version}",
            "extensions": ", ".join(map(str, state.extensions)) or "none",
            "active requests": state.active_requests,
            "health": "healthy" if health else f"unhealthy: {health.message}",
        }
        for name, value in rows.items():
            click.echo(f"{name:17}{one_line(value)}")
    if not health:
        raise SystemExit(1)
