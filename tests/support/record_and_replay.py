"""Records both clients' calls to a worker through the command, and replays them without it."""

import dataclasses
import json
import subprocess

from sglang_ref_server.testing import Server
from sglang_scheduler import SchedulerClient, SchedulerError
from tests.support.recording import record_command

IDS = [50, 35, 28, 46, 31]


def python_results(address, **settings):
    """Most of these are sampled, so only a replay could give them twice."""

    def comparable(result):
        assert result.usage.completion_tokens
        # On some protocols each sample is a call, and equal calls may change places.
        samples = sorted(
            repr(dataclasses.asdict(each) | {"index": 0}) for each in result.completions
        )
        return samples, result.prompt_logprobs, result.usage.completion_tokens

    short = {"max_new_tokens": 6, "ignore_eos": True}
    with SchedulerClient(address, **settings) as client:
        found = [client.protocol(), client.model_info()]
        found.append(comparable(client.generate("The capital of France is", **short)))
        found.append(comparable(client.generate(IDS, n=2, top_logprobs=2, **short)))
        with client.stream(IDS[:3], logprobs=True, **short) as events:
            found += [list(events), events.result().usage]
        found.append(client.score(IDS[:2], IDS[2:]).logprob)
        try:
            client.generate(IDS * 20_000, **short)
        except SchedulerError as error:
            found.append((type(error), str(error)))
    return found


def go_results(address, program):
    def result(*flags):
        command = [program, "-target", address, "-ids", "7,8,9", "-n", "1", "-json", *flags]
        return json.loads(subprocess.check_output(command)) | {"request_id": None}

    return [result(), result("-no-stream")]


def check_replay_equals_worker(address, folder, go_program, **settings):
    path, program = folder / "traffic.jsonl", go_program("examples/generate")
    with record_command(address, path) as recorder:
        live = python_results(recorder.address, **settings), go_results(recorder.address, program)
    # The recorder was killed, and not stopped.
    with Server(replay=path) as server:
        assert python_results(server.address, **settings) == live[0]
        assert go_results(server.address, program) == live[1]
    assert all(result["completions"][0]["token_ids"] for result in live[1])
