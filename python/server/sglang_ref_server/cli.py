"""The `sglang-ref-server` command."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from . import extras, logs
from .config import LOG_LEVELS, PROTOCOLS, SIM, ServerConfig, StartupError
from .flag_checks import checked_config

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULTS = ServerConfig(model_path="")
_POSITIVE = click.IntRange(1, 2**31 - 1)
_LIST_FLAGS = ("--lora-paths", "--disaggregation-peers")
_MS = click.FloatRange(0, 10_000)


def _option(flag: str, help: str, **settings: Any) -> Callable[[F], F]:
    default = getattr(_DEFAULTS, flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, help=help, default=default, show_default=bool(default), **settings)


def _parser_name(_: click.Context, flag: click.Parameter, name: str | None) -> str | None:
    if name in (None, "auto"):
        return None
    from sglang_scheduler.text._replies.table import parser_names

    known = parser_names(str(flag.name).replace("_call", ""))
    if name not in known:
        raise click.BadParameter(f"must be one of auto, {', '.join(known)}, got {name!r}")
    return name


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As in SGLang, a flag for a list takes several values."""
        spread: list[str] = []
        for argument in args:
            if spread[1:] and spread[-2] in _LIST_FLAGS and not argument.startswith("-"):
                spread.append(spread[-2])
            spread.append(argument)
        return super().parse_args(ctx, spread)


@click.command(cls=_Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--model-path",
    metavar="NAME_OR_DIR",
    help="A Hugging Face name, a checkpoint folder, 'tiny' (no download) or 'sim' (no torch).",
)
@_option("--revision", "Branch, tag or commit of a hub model.  [default: main]")
@_option("--dry-run", "Only say whether the model will be served, and what it needs.", is_flag=True)
@_option("--host", "Address to listen on.")
@_option("--port", "Port to listen on; 0 picks a free one.", type=click.IntRange(0, 65535))
@_option(
    "--http-port",
    "Serve SGLang's HTTP API on this port too; 0 picks a free one.",
    type=click.IntRange(0, 65535),
)
@_option("--tls-cert", "Serve TLS with this PEM certificate chain.", metavar="FILE")
@_option("--tls-key", "That certificate's private key.", metavar="FILE")
@_option("--tls-client-ca", "Accept only clients that these roots vouch for.", metavar="FILE")
@_option("--tls-peer-ca", "The roots that a decode worker trusts for its peers.", metavar="FILE")
@_option(
    "--api-key",
    "Require the header `authorization: Bearer KEY`.",
    envvar="SGLANG_API_KEY",
    show_envvar=True,
    metavar="KEY",
)
@_option(
    "--admin-api-key",
    "Require this key instead for what changes the server: weights, pauses, aborts and the like.",
    envvar="SGLANG_ADMIN_API_KEY",
    show_envvar=True,
    metavar="KEY",
)
@_option("--workers", "Independent workers, on consecutive ports.", type=click.IntRange(1, 1024))
@_option(
    "--protocol", "The wire format, and which server to behave like.", type=click.Choice(PROTOCOLS)
)
@_option("--exact-quirks", "Also copy the hangs and bugs of --protocol's engine.", is_flag=True)
@_option(
    "--incremental-streaming-output",
    "Over HTTP and under sglang-api-v1, stream only the new output in each message.",
    is_flag=True,
)
@_option("--device", "cpu, cuda or cuda:N; auto is CUDA if present.")
@_option(
    "--dtype",
    "Type of the weights. auto is a 16-bit type on CUDA and the checkpoint's on the CPU, "
    "where arithmetic is always float32.",
    type=click.Choice(["auto", "float32", "float", "bfloat16", "float16", "half"]),
)
@_option(
    "--ops",
    "The kernels to compute with; auto is the fastest that run here.",
    type=click.Choice(
        ["auto", "torch", "native-avx512", "native-avx2", "native-portable", "triton"]
    ),
)
@_option("--threads", "CPU threads.  [default: the usable cores]", type=click.IntRange(1, 1024))
@_option("--tokenizer-path", "Tokenizer name or folder.  [default: the model's]")
@_option("--skip-tokenizer-init", "Serve as SGLang does without a tokenizer.", is_flag=True)
@_option("--served-model-name", "Name reported to gateways.  [default: --model-path]")
@_option(
    "--context-length",
    "Most tokens of prompt plus output.  [default: the model's]",
    type=click.IntRange(2, 2**31 - 1),
)
@_option(
    "--max-total-tokens",
    "Size of the KV pool in tokens, rounded down to pages.  [default: from free memory]",
    type=click.IntRange(2, 2**31 - 1),
)
@_option(
    "--max-mamba-cache-size",
    "A recurrent model's states, for samples and cached prefixes.  [default: from free memory]",
    type=_POSITIVE,
)
@_option("--max-running-requests", "Most samples computed in one step.", type=_POSITIVE)
@_option(
    "--max-queued-requests",
    "Most requests that may wait; more get RESOURCE_EXHAUSTED.",
    type=click.IntRange(min=0),
)
@_option(
    "--chunked-prefill-size",
    "Most prompt tokens computed in one step; -1 means no limit.  "
    "[default: 512, and more on a GPU, by its memory]",
    type=click.IntRange(min=-1),
)
@_option("--page-size", "Tokens per KV page; prefixes are cached in whole pages.", type=_POSITIVE)
@_option("--disable-radix-cache", "Never reuse a prefix between requests.", is_flag=True)
@_option(
    "--disable-overlap-schedule",
    "Do not plan or send anything while a device computes a step.",
    is_flag=True,
)
@_option(
    "--hicache-storage-backend",
    "Keep the prefix cache's pages on disk too, within --allowed-path.",
    type=click.Choice(["file"]),
)
@_option(
    "--hicache-storage-backend-extra-config",
    "That cache's file_storage_path and max_size.",
    metavar="JSON",
)
@_option(
    "--hicache-write-policy",
    "Write a page once it is computed, or only once it would be lost.",
    type=click.Choice(["write_through", "write_back"]),
)
@_option(
    "--speculative-algorithm",
    "NGRAM drafts tokens from the prompt and earlier output, and verifies them in one step.",
    type=click.Choice(["NGRAM"], case_sensitive=False),
)
@_option("--speculative-num-draft-tokens", "Most tokens in a draft.", type=click.IntRange(1, 32))
@_option(
    "--speculative-ngram-external-corpus-path",
    "A file with a JSON string on each line, which NGRAM drafts from too.",
    metavar="FILE",
)
@_option(
    "--speculative-ngram-external-corpus-max-tokens",
    "Most tokens in all corpora together.",
    type=click.IntRange(1, 2**30),
)
@_option(
    "--speculative-ngram-external-sam-budget",
    "Most tokens in a draft from a corpus.",
    type=click.IntRange(1, 32),
)
@_option("--is-embedding", "Serve a causal model's last hidden state through Embed.", is_flag=True)
@_option(
    "--enable-return-routed-experts", "Let requests ask for each token's experts.", is_flag=True
)
@_option(
    "--expert-distribution-recorder-mode",
    "Let admins record how many tokens each expert gets.",
    type=click.Choice(["stat"]),
)
@_option(
    "--expert-distribution-recorder-buffer-size",
    "That record keeps this many of the latest steps; -1 keeps all.",
    type=click.IntRange(-1, 2**20),
)
@_option(
    "--expert-distribution-recorder-dir",
    "Where it is dumped.  [default: a new temporary folder]",
    metavar="DIR",
    envvar="SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR",
)
@_option("--lora-paths", "PEFT folders to load and pin.", multiple=True, metavar="[NAME=]DIR...")
@_option("--max-loaded-loras", "Most adapters that are loaded at once.", type=_POSITIVE)
@_option(
    "--allowed-path",
    "A folder within which RPCs may read weights and adapters, and write traces and "
    "cached pages. May be repeated.",
    multiple=True,
    metavar="DIR",
)
@_option("--allow-remote-media", "Fetch the http(s) image URLs in requests.", is_flag=True)
@_option("--allow-remote-weights", "Take weights from URLs and other hosts.", is_flag=True)
@_option(
    "--logit-processor",
    "A function that requests may name in custom_logit_processor. May be repeated.",
    multiple=True,
    metavar="NAME=module:callable",
)
@_option("--reasoning-end", "The text that closes a thinking block.")
@_option("--enable-cache-report", "Count cached tokens in OpenAI's `usage`.", is_flag=True)
@_option(
    "--tool-call-parser",
    "How the model writes tool calls, for HTTP and rules.  [default: auto]",
    metavar="NAME",
    callback=_parser_name,
)
@_option(
    "--reasoning-parser",
    "How it writes its thinking.  [default: auto]",
    metavar="NAME",
    callback=_parser_name,
)
@_option(
    "--disaggregation-mode",
    "Be one half of a pair: compute prompts for a peer, or continue the peer's.",
    type=click.Choice(["null", "prefill", "decode"]),
)
@_option(
    "--disaggregation-bootstrap-port",
    "Where a prefill worker hands out KV; 0 picks a free one.",
    type=click.IntRange(0, 65535),
)
@_option(
    "--disaggregation-peers",
    "What a decode worker may connect to.  [default: loopback]",
    multiple=True,
    metavar="HOST_OR_NETWORK...",
)
@_option(
    "--disaggregation-timeout",
    "Seconds that one half waits for the other.",
    type=click.FloatRange(0, 86400, min_open=True),
)
@_option("--sim-prefill-ms", "sim's time for each prompt token that it computes.", type=_MS)
@_option("--sim-decode-ms", "sim's time for each step that decodes.", type=_MS)
@_option(
    "--sim-profile",
    "sim takes as long as the worker that `sglang-scheduler calibrate` fitted this file to.",
    metavar="FILE",
)
@_option("--sim-recurrent", "sim keeps recurrent state, as a hybrid model does.", is_flag=True)
@_option(
    "--sim-model",
    "sim takes this model's name, configuration and tokenizer, and none of its weights.",
    metavar="NAME_OR_DIR",
)
@_option(
    "--sim-memory-gb",
    "The GiB that this model's cache would have. They are not allocated.  [default: 64]",
    type=click.FloatRange(0, 1 << 20, min_open=True),
)
@_option("--script", "Rules that force outputs and faults, as JSON.", metavar="FILE")
@_option("--replay", "Answer from this recording, in place of a model.", metavar="FILE")
@_option(
    "--replay-speed",
    "1 keeps the recorded pace, and 2 is twice as fast.  [default: at once]",
    type=click.FloatRange(0.001, 1_000_000),
)
@_option("--enable-admin", "Serve the admin service, and the HTTP admin routes.", is_flag=True)
@_option(
    "--stop-on-stdin-close", "Stop when standard input ends, as with its parent.", is_flag=True
)
@_option("--enable-metrics", "Serve Prometheus metrics over HTTP.", is_flag=True)
@_option("--metrics-port", "Their port; 0 picks a free one.", type=click.IntRange(0, 65535))
@_option("--random-seed", "Seeds the requests that bring no seed of their own.", type=int)
@_option(
    "--log-level",
    "Logs go to standard error.",
    type=click.Choice(LOG_LEVELS, case_sensitive=False),
)
@click.version_option(package_name="sglang-scheduler")
def main(**flags: Any) -> None:
    """Serve a model over SGLang's scheduler gRPC protocol, or replay a recording.

    Prints `ready grpc://HOST:PORT key=value...` once it accepts requests.
    """
    config = checked_config(flags)
    is_sim = config.model_path == SIM
    needed = ["numpy"] if is_sim else ["torch", "safetensors", "numpy"]
    if is_replay := config.replay is not None:
        needed = ["grpc_health", "grpc_reflection"]
    needed += ["prometheus_client"] * config.enable_metrics
    needed += ["aiohttp", "msgspec"] * (config.http_port is not None)
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise click.ClickException(
            f"the server needs {', '.join(missing)}. "
            f"Run: {extras.install_command('sim' if is_sim or is_replay else 'server')}"
        )
    logs.configure(config.log_level, config.api_key, config.admin_api_key)

    # OpenMP's threads would spin for milliseconds after each op, starving whatever shares the
    # cores. OpenMP reads these when torch is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")
    if is_sim:  # sim multiplies no matrices, and each of numpy's threads takes time to start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from .app import run
    from .dry_run import report
    from .sim_profile import name_its_settings, with_profile

    try:
        if config.sim_profile is not None:
            source_of = click.get_current_context().get_parameter_source
            typed = [n for n in flags if source_of(n) is not click.core.ParameterSource.DEFAULT]
            config = with_profile(config, typed)
        if config.dry_run:
            for line in report(config):
                click.echo(line)
        else:
            run(config)
    except StartupError as error:
        message = name_its_settings(" ".join(str(error).split()), config)
        raise click.ClickException(message) from None
