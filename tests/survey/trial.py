"""Serves a tiny model of each causal architecture, and compares it with transformers."""

import atexit
import gc
import multiprocessing
import os
import resource
import signal
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import sglang_ref_server.model.hf.build  # noqa: F401  Each child would import it again.
from sglang_ref_server.config import StartupError
from tests.support.answers import ask_together
from tests.support.servers import serve
from tests.support.zoo_checks import Reference, text_prompts
from tests.survey.shrinking import DoesNotShrink, write_shrunk

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
SERVED, REFUSED, WRONG, NOT_SHRUNK = "served", "refused", "wrong", "not shrunk"
_TOKENS = 6
_MOST_BYTES, _MOST_SECONDS = 6 << 30, 300


class Outcome(NamedTuple):
    verdict: str
    note: str  # How it is served, or why it is not.
    trace: str = ""


def survey(kinds, jobs):
    """Yield each kind with its outcome. Each has a process, so that none can harm the next."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # What this imports, no child imports again.
        write_shrunk("mixtral", Path(folder))
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or extension modules report their objects as leaked.
    context, waiting, running = multiprocessing.get_context("fork"), list(kinds), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            kind, (receiver, sender) = waiting.pop(0), context.Pipe(duplex=False)
            child = context.Process(target=_in_child, args=(kind, sender))
            child.start()
            sender.close()
            running[receiver] = kind, child
        for receiver in wait(list(running)):
            kind, child = running.pop(receiver)
            try:
                outcome = receiver.recv()
            except EOFError:
                outcome = Outcome(WRONG, "its process died or hung")
            receiver.close()
            child.join()
            yield kind, outcome


def _in_child(kind, sender):
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.alarm(_MOST_SECONDS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Each family has warnings of its own.
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome = Outcome(SERVED, _compare(Path(folder), write_shrunk(kind, Path(folder))))
        except Exception as error:
            verdict = {DoesNotShrink: NOT_SHRUNK, StartupError: REFUSED}.get(type(error), WRONG)
            error.__suppress_context__ = False
            reason = " ".join(str(error).replace(folder, "the model").split())
            outcome = Outcome(verdict, reason, traceback.format_exc())
    sender.send(outcome)


def _compare(folder, model):
    """Prompts run in a batch and in chunks, first scored and cold, and then from the cache."""
    reference, prompts = Reference(folder, model), text_prompts(45, 2, 23)
    flags = {"page_size": 4, "chunked_prefill_size": 28, "max_total_tokens": 512, "threads": 1}
    with serve(folder, max_running_requests=8, **flags) as server:
        for way, scored_from in (("cold", 0), ("warm", -1)):
            requests = [each.request(_TOKENS, logprob_start_len=scored_from) for each in prompts]
            answers = ask_together(server, requests)
            for prompt, answer in zip(prompts, answers, strict=True):
                assert len(answer.ids) == _TOKENS, f"{way}: it ended with {answer.finish_reason}"
                reference.check(prompt, answer, way)
        assert answers[0].cached_tokens, "nothing was cached"
        return "transformers" if server.deployment.backend["ops"] == "transformers" else "own"
