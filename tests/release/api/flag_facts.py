"""Facts about the commands' flags and arguments."""

import click

from sglang_ref_server.cli import main as server_command
from sglang_scheduler.cli import main as client_command


def facts():
    yield from of_command("sglang-ref-server", server_command)
    yield from of_command("sglang-scheduler", client_command)


def of_command(path, command):
    # One fact names them all, so that a new one changes it.
    required = sorted(each.opts[0] for each in command.params if each.required)
    yield f"{path} requires ({', '.join(required)})"
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"{path} {argument.name} by position {position}"
    for parameter in command.params:
        for spelling in parameter.opts + parameter.secondary_opts:
            yield from (f"{path} {spelling} {fact}" for fact in _of_parameter(parameter))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from of_command(f"{path} {name}", subcommand)


def _of_parameter(parameter):
    described = parameter.to_info_dict()
    kind, default = described["type"], described["default"]
    if described.get("is_flag"):
        yield "is a switch"
        default = bool(default)
    else:
        yield f"takes {kind['param_type'].lower()}"
    yield f"defaults to {default!r}"
    if parameter.multiple or parameter.nargs == -1:
        yield "repeats"
    if parameter.envvar:
        yield f"reads ${parameter.envvar}"
    yield from (f"allows {choice}" for choice in kind.get("choices", ()))
    if "min" in kind:
        opening, closing = "[("[kind["min_open"]], "])"[kind["max_open"]]
        yield f"within {opening}{kind['min']}, {kind['max']}{closing}"
