"""The routes that pause and slow the engine, release its memory, load adapters, and profile."""

from collections.abc import Awaitable
from typing import Any

from ...front_end import control
from ...worker import checks
from ...worker.control.profiling import ProfileParams
from ...worker.control.settings import MOST_DELAY_S, Settings
from ...worker.errors import ErrorKind, Infeasible, invalid
from ..errors import Malformed
from ..route import Answer, Call, Json, Route, Served, Text
from .conventions import GET_OR_POST, admin_route, choice, note_hints, optional_body


def routes(served: Served) -> list[Route]:
    handlers = _Handlers(served)
    return [
        admin_route("/pause_generation", handlers.pause),
        admin_route("/continue_generation", handlers.resume),
        admin_route("/release_memory_occupation", handlers.release_memory, methods=GET_OR_POST),
        admin_route("/resume_memory_occupation", handlers.resume_memory, methods=GET_OR_POST),
        admin_route("/slow_down", handlers.slow_down, methods=GET_OR_POST),
        admin_route("/load_lora_adapter", handlers.load_adapter, handlers.load_failure),
        admin_route("/unload_lora_adapter", handlers.unload_adapter, _adapter_failure),
        admin_route("/load_lora_adapter_from_tensors", _refuse_tensors, _adapter_failure),
        admin_route("/start_profile", handlers.start_profile, methods=GET_OR_POST),
        admin_route("/stop_profile", handlers.stop_profile, methods=GET_OR_POST),
    ]


class _Handlers:
    def __init__(self, served: Served) -> None:
        self._worker, self._ignored = served.worker, served.ignored

    async def pause(self, call: Call) -> Answer:
        await self._worker.pausing.pause(choice(call.body(), "mode", control.PAUSE_MODES))
        return Json({"message": control.PAUSED, "status": "ok"})

    async def resume(self, call: Call) -> Answer:
        note_hints(self._ignored, call.body(), "torch_empty_cache")
        await self._worker.pausing.resume()
        return Json({"message": control.CONTINUED, "status": "ok"})

    async def release_memory(self, call: Call) -> Answer:
        tags = call.body().list_of("tags", str)
        await control.move_memory(self._worker.pausing.release_memory, tags)
        return Json(None)

    async def resume_memory(self, call: Call) -> Answer:
        tags = call.body().list_of("tags", str)
        await control.move_memory(self._worker.pausing.resume_memory, tags)
        return Json(None)

    async def slow_down(self, call: Call) -> Answer:
        body, name = call.body(), "forward_sleep_time"
        if name not in body.values:  # A null ends the delay, as a number below zero does.
            raise invalid(name, "is required", Malformed)
        delay_s = checks.number(name, max(body.get(name, float, 0.0), 0.0), 0, MOST_DELAY_S)
        await self._worker.settings.change(Settings(step_delay_s=delay_s))
        return Json(None)

    async def load_adapter(self, call: Call) -> Answer:
        body = call.body()
        await control.load_adapter(
            self._worker,
            lora_id=body.get("lora_id", str, ""),
            name=body.need("lora_name", str),
            path=body.need("lora_path", str),
            pinned=body.get("pinned", bool, False),
        )
        return self._adapters()

    async def unload_adapter(self, call: Call) -> Answer:
        body = call.body()
        lora_id, name = body.get("lora_id", str, ""), body.need("lora_name", str)
        try:
            self._worker.adapter_loader.unload(lora_id=lora_id, name=name)
        except Infeasible as error:  # An adapter that is not loaded gives 400 too.
            return Json(_adapter_failure(400, error.message), 400)
        return self._adapters()

    async def start_profile(self, call: Call) -> Answer:
        body = optional_body(call)
        body.refuse(*control.UNSERVED_PROFILE_FIELDS)
        params = ProfileParams(
            output_dir=body.get("output_dir", str, ""),
            activities=body.list_of("activities", str),
            start_step=body.get("start_step", int, 0),
            num_steps=body.get("num_steps", int, None),
            with_stack=body.get("with_stack", bool, True),
            record_shapes=body.get("record_shapes", bool, True),
            by_stage=body.get("profile_by_stage", bool, False),
        )
        return await _profile_reply(self._worker.profiling.start(params))

    async def stop_profile(self, _: Call) -> Answer:
        return await _profile_reply(self._worker.profiling.stop())

    def load_failure(self, _: int, message: str) -> Any:
        return _adapter_reply(message, control.adapter_paths(self._worker))

    def _adapters(self) -> Answer:
        return Json(_adapter_reply("", control.adapter_paths(self._worker)))


def _adapter_reply(problem: str, loaded: dict[str, str] | None) -> Any:
    """SGLang sends its scheduler's whole message, which has two fields for its own routing."""
    outcome = {"success": not problem, "error_message": problem, "loaded_adapters": loaded}
    return {"rid": None, "http_worker_ipc": None, **outcome}


def _adapter_failure(_: int, message: str) -> Any:
    return _adapter_reply(message, None)


async def _refuse_tensors(_: Call) -> Answer:
    problem = "this server reads no pickled handles; use /load_lora_adapter with a folder"
    raise invalid("serialized_named_tensors", problem)


async def _profile_reply(outcome: Awaitable[str]) -> Answer:
    try:
        return Text(await outcome + "\n")
    except Infeasible as error:
        if error.kind is not ErrorKind.WRONG_STATE:
            raise
        return Text(error.message + "\n", 500)  # SGLang lets its profiler's exception through.
