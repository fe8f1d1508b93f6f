"""A Chrome trace that is written in parts, so that little of it is ever in memory.

torch keeps a recording until it ends, and then needs many times its size to write it.
"""

import mmap
import re
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from ..backend import ProfileOptions
from ..memory import require_room

# Events come from the interpreter, so the processor's time bounds how many a part has.
_PART_SECONDS = 0.1
_WRITING_BYTES = 128 << 20  # This is set aside while a part is recorded, for torch to write it in.
_EVENTS_BEGIN = re.compile(rb'"traceEvents":\s*\[')
_END = b"]}\n"


class Trace:
    """One trace file, which is whole JSON after every write. It belongs to the engine's thread."""

    def __init__(self, path: Path, options: ProfileOptions) -> None:
        self.path, self._options = path, options
        self.size = 0
        self._part: tuple[profile, mmap.mmap] | None = None
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return self._part is not None and time.process_time() > self._due_at

    def record(self) -> None:
        """Begin a part, unless one is being recorded."""
        if self._part is not None:
            return
        options = self._options
        activities = [ProfilerActivity.CPU] * options.cpu
        activities += [ProfilerActivity.CUDA] * (options.gpu and torch.cuda.is_available())
        recording = profile(
            activities=activities,
            with_stack=options.with_stack,
            record_shapes=options.record_shapes,
            profile_memory=options.memory,
        )
        require_room(_WRITING_BYTES)
        room = mmap.mmap(-1, _WRITING_BYTES, flags=mmap.MAP_PRIVATE)
        recording.start()
        self._part, self._due_at = (recording, room), time.process_time() + _PART_SECONDS

    def write(self) -> None:
        """End the part that is being recorded, if any, and add its events to the file."""
        if self._part is None:
            return
        (recording, room), self._part = self._part, None
        room.close()
        recording.stop()
        scratch = self.path.with_suffix(".part")
        try:
            recording.export_chrome_trace(str(scratch))
            self._append(scratch.read_bytes())
        finally:
            scratch.unlink(missing_ok=True)

    def _append(self, part: bytes) -> None:
        if not (begin := _EVENTS_BEGIN.search(part)):
            raise ValueError("torch wrote no list of events")
        # Only the file's own name follows the events, and that may have a bracket in it.
        name_at = part.rfind(b'"traceName"', begin.end())
        end = part.rindex(b"]", begin.end(), name_at if name_at > 0 else None)
        with self.path.open("r+b" if self.size else "wb") as file:
            if self.size:
                file.seek(self.size - len(_END))
                file.writelines((b",", memoryview(part)[begin.end() : end], _END))
            else:
                file.writelines((memoryview(part)[:end], _END))
            self.size = file.tell()
