"""The routes that record how many tokens each expert gets."""

from collections.abc import Awaitable, Callable
from functools import partial

from ..route import Answer, Call, Route, Served, Text
from .conventions import GET_OR_POST, admin_route


def routes(served: Served) -> list[Route]:
    recording = served.worker.expert_recording
    actions: dict[str, tuple[Callable[[], Awaitable[object]], str]] = {
        "/start_expert_distribution_record": (
            recording.start,
            "Start recording the expert distribution.",
        ),
        "/stop_expert_distribution_record": (
            recording.stop,
            "Stop recording the expert distribution.",
        ),
        "/dump_expert_distribution_record": (recording.dump, "Dump expert distribution record."),
    }
    return [
        admin_route(path, partial(_act, *action), methods=GET_OR_POST)
        for path, action in actions.items()
    ]


async def _act(action: Callable[[], Awaitable[object]], words: str, _: Call) -> Answer:
    await action()
    return Text(words + "\n")
