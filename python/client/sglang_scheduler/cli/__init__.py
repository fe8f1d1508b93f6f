"""The `sglang-scheduler` command."""

import io
import sys

import click

from sglang_scheduler.cli import batch, bench, chat, check, embed, generate, info, record
from sglang_scheduler.cli.calibrate import command as calibrate
from sglang_scheduler.cli.diff import command as diff


@click.group(
    commands=[
        info.info,
        generate.generate,
        chat.chat,
        embed.embed,
        batch.batch,
        bench.bench,
        record.record,
        calibrate.calibrate,
        check.check,
        diff.diff,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="sglang-scheduler")
def main() -> None:
    """Talk to an SGLang worker over gRPC, with no gateway."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write characters that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
