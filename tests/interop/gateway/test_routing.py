"""smg in front of two workers."""

import contextlib
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import openai

from sglang_scheduler import SchedulerClient
from tests.support.gateway import chat, computed_tokens, direct_chat, smg, url
from tests.support.servers import eventually, serve, spawn

PAGE_SIZE = 16
PREFIX_TOKENS = 10 * PAGE_SIZE


def test_repeated_prefixes_return_to_the_worker_that_has_them():
    # A worker that is new to smg gets some of the others' hits, to fill its cache.
    policy = ["--policy", "cache_aware", "--worker-warmup-divert-every", 0]
    with (
        serve() as first,
        serve() as second,
        smg("--worker-urls", url(first), url(second), *policy) as gateway,
    ):

        def cached_tokens(text):
            return chat(gateway, text).usage.prompt_tokens_details.cached_tokens

        # Until both hold some, so that always picking one worker would miss.
        prefixes = []
        while min(map(computed_tokens, (first, second))) < 2 * PREFIX_TOKENS:
            prefixes.append(string.ascii_letters[len(prefixes)] * PREFIX_TOKENS)
            assert cached_tokens(prefixes[-1]) < PAGE_SIZE
        # Several in a row, so that taking turns would miss.
        hits = [cached_tokens(prefix + ending) for prefix in prefixes for ending in "123"]
    assert min(hits) >= PREFIX_TOKENS


def test_new_requests_succeed_after_one_of_two_workers_is_killed_under_load(tiny, direct):
    wanted = direct_chat(direct, "Hello").completions[0].text
    killed = threading.Event()

    def load():
        """Keeps asking, and returns the answers to ten requests made after the kill."""
        answers = []
        while len(answers) < 10:
            if killed.is_set():
                answers.append(chat(gateway, "Hello").choices[0].message.content)
            else:
                with contextlib.suppress(openai.APIError):  # It may die with the worker.
                    chat(gateway, "Hello", max_tokens=150)
        return answers

    with (
        spawn("--model-path", "tiny", "--device", "cpu", "--threads", 1) as victim,
        SchedulerClient(victim.address) as watcher,
        smg("--worker-urls", url(tiny), url(victim), "--policy", "round_robin") as gateway,
        ThreadPoolExecutor(4) as pool,
    ):
        callers = [pool.submit(load) for _ in range(4)]
        try:
            eventually(lambda: watcher.server_info().active_requests)
            victim.kill()
            victim.wait()
        finally:
            killed.set()
        assert [caller.result() for caller in callers] == [[wanted] * 10] * 4
