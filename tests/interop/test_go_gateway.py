"""The official OpenAI client against the Go example gateway, while a chat worker dies and returns.

The expected values come from the Python client, which calls a worker directly.
"""

import contextlib
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import openai
import pytest

from sglang_scheduler import AdminClient, SchedulerClient
from sglang_scheduler.script import Rule
from tests.support.gateway import openai_client, user
from tests.support.go_gateway import go_gateway
from tests.support.servers import eventually, serve, spawn

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
ARGUMENTS = [{"city": "Oslo", "warm": False}, {"city": "Rome", "warm": True}]
CALLS = "".join(
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': each})}\n</tool_call>"
    for each in ARGUMENTS
)
# The model tiny writes noise, so rules say its calls and its thoughts. All else is the model's own.
SCRIPT = [
    Rule(prompt_contains="9 degrees", text="Go to Rome."),
    Rule(prompt_contains="Where is it warm?", text=f"<think>Look it up.</think>{CALLS}"),
    Rule(prompt_contains="Think first.", text="<think>Zwölf.</think>Twelve."),
    Rule(),
]
SAMPLED = {"n": 2, "seed": 7, "logprobs": True, "top_logprobs": 3}
NO_SPACES = {32: -50, 10: -50, 9: -50, 13: -50}
TEXTS = ["One", "Größe Δ"]


def complete(client, streamed, messages, **options):
    """Returns the whole reply, which for a stream is the client's own sum of the chunks."""
    options |= {"model": "chat", "messages": messages}
    if not streamed:
        reply = client.chat.completions.create(**options)
        type(reply).model_validate(reply.to_dict())  # The client builds its models unchecked.
        return reply
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(**options):
        state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


def check_samples(client, expected, streamed):
    reply = complete(client, streamed, user("Name a colour."), max_tokens=8, **SAMPLED)
    for choice, sample in zip(reply.choices, expected.samples.completions, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", sample.text)
        assert choice.finish_reason == sample.finish_reason
        for got, want in zip(choice.logprobs.content, sample.logprobs, strict=True):
            entries = [(want.token_id, want.logprob), *want.top.items()]
            for ours, (token_id, logprob) in zip([got, *got.top_logprobs], entries, strict=True):
                assert bytes(ours.bytes) == expected.token_bytes(token_id)
                assert ours.logprob == pytest.approx(logprob, abs=1e-4)
    usage = expected.samples.usage
    assert reply.usage.prompt_tokens == usage.prompt_tokens
    assert reply.usage.completion_tokens == usage.completion_tokens


def check_tools(client, expected, streamed):
    messages = user("Where is it warm?")
    reply = complete(client, streamed, messages, tools=TOOLS)
    (choice,) = reply.choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Look it up.")
    assert [json.loads(each.function.arguments) for each in calls] == ARGUMENTS
    assert [each.function.name for each in calls] == ["weather"] * 2
    assert len({each.id for each in calls}) == 2
    assert reply.usage.prompt_tokens == expected.tool_prompt_tokens
    results = zip(calls, ("2 degrees", "9 degrees"), strict=True)
    messages += [choice.message]
    messages += [{"role": "tool", "tool_call_id": c.id, "content": text} for c, text in results]
    (choice,) = complete(client, streamed, messages, tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "Go to Rome.")


def check_forced_call(client, expected, streamed):
    named = {"type": "function", "function": {"name": "weather"}}
    options = {"tools": TOOLS, "tool_choice": named, "temperature": 0, "logit_bias": NO_SPACES}
    (call,) = complete(client, streamed, user("Call it."), **options).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == expected.forced


def check_reasoning(client, expected, streamed):
    message = complete(client, streamed, user("Think first.")).choices[0].message
    assert (message.reasoning_content, message.content) == ("Zwölf.", "Twelve.")


def check_schema(client, expected, streamed):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    options = {"response_format": form, "temperature": 0, "logit_bias": NO_SPACES}
    text = complete(client, streamed, user("Pick a city."), **options).choices[0].message.content
    assert text == expected.json_text
    assert json.loads(text).keys() == {"city", "warm"}


CHECKS = [
    partial(check, streamed=streamed)
    for check in (check_samples, check_tools, check_forced_call, check_reasoning, check_schema)
    for streamed in (False, True)
]


def check_embeddings(client, expected):
    for form in (openai.omit, "float"):  # By default the client asks for base64, and decodes it.
        reply = client.embeddings.create(model="embed", input=TEXTS, encoding_format=form)
        for got, want in zip(reply.data, expected.vectors, strict=True):
            assert got.embedding == pytest.approx(want, abs=1e-5)
    (short,) = client.embeddings.create(model="embed", input=TEXTS[0], dimensions=4).data
    assert short.embedding == pytest.approx(expected.short_vector, abs=1e-5)


def ask_directly(chat_address, embed_address):
    greedy = {"temperature": 0, "logit_bias": NO_SPACES}
    with SchedulerClient(chat_address) as chat, SchedulerClient(embed_address) as embed:
        forced = chat.chat(user("Call it."), tools=TOOLS, tool_choice="weather", **greedy)
        in_json = chat.chat(user("Pick a city."), json_schema=SCHEMA, **greedy)
        with_tools = chat.chat(user("Where is it warm?"), tools=TOOLS, max_new_tokens=1)
        return SimpleNamespace(
            samples=chat.chat(user("Name a colour."), max_new_tokens=8, **SAMPLED),
            token_bytes=chat.tokenizer().token_bytes,
            tool_prompt_tokens=with_tools.usage.prompt_tokens,
            forced=forced.completions[0].tool_calls[0].arguments,
            json_text=in_json.completions[0].text,
            vectors=[embed.embed(each) for each in TEXTS],
            short_vector=embed.embed(TEXTS[0], dimensions=4),
        )


def stalled(admin):
    return [call for call in admin.journal if call.outcome == "stalled"]


def hold_one_of_each_on_both(threads, admins, jobs):
    """Starts each job twice, and returns the futures once every request waits with no token.

    The pool picks the worker with fewer calls, so the two of a pair go to different workers.
    """
    for admin in admins:
        admin.script(*(dataclasses.replace(rule, stall_after_tokens=0) for rule in SCRIPT))
    before, futures = sum(len(stalled(admin)) for admin in admins), []
    for job in jobs:
        for _ in admins:
            futures.append(threads.submit(job))
            eventually(lambda: sum(len(stalled(each)) for each in admins) == before + len(futures))
    for admin in admins:
        assert sum(call.output_tokens == 0 for call in stalled(admin)) == len(jobs)
        admin.script(*SCRIPT)
    return futures


def read_to_the_end(stream):
    """Returns a stream's text, and the error that ended it, if any."""
    text = ""
    try:
        for chunk in stream:
            text += chunk.choices[0].delta.content or ""
    except openai.APIError as error:
        return text, error.body["type"]
    return text, None


def test_every_feature_outlasts_the_death_and_return_of_a_worker(go_program):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        # It is entered first, so that after a failure the workers' end frees its threads.
        threads = enter(ThreadPoolExecutor(2 * len(CHECKS)))
        flags = ["--model-path", "tiny", "--device", "cpu", "--threads", 1, "--enable-admin"]
        victim, survivor = enter(spawn(*flags)), enter(serve(enable_admin=True, threads=1))
        embedder = enter(serve(is_embedding=True, threads=1))
        expected = ask_directly(survivor.address, embedder.address)
        workers = [victim.address, survivor.address]
        url = enter(go_gateway(go_program, chat=workers, embed=[embedder.address]))
        client = enter(openai_client(url))
        admins = on_victim, on_survivor = [enter(AdminClient(each)) for each in workers]
        jobs = [partial(check, client, expected) for check in CHECKS]

        # Each worker has a stream that is under way, and one request of each kind with no token.
        for admin in admins:
            admin.script(Rule(text="12345", stall_after_tokens=2))
        count = {"model": "chat", "messages": user("Count."), "stream": True}
        streams = [enter(client.chat.completions.create(**count)) for _ in admins]
        eventually(lambda: all(len(stalled(admin)) == 1 for admin in admins))
        waiting = hold_one_of_each_on_both(threads, admins, jobs)
        check_embeddings(client, expected)

        victim.kill()
        victim.wait()
        on_survivor.release_stalls()
        for future in waiting:
            future.result()
        assert set(map(read_to_the_end, streams)) == {("12", "server_error"), ("12345", None)}
        assert sum("Count." in call.prompt for call in on_survivor.journal) == 1
        # The calls and their results went back into the prompt.
        turns = [call.prompt for call in on_survivor.journal if "9 degrees" in call.prompt]
        assert len(turns) == 4
        assert all(json.dumps(each) in turn for each in ARGUMENTS for turn in turns)

        # The gateway serves while the worker is down, and uses it again once it is back.
        for job in jobs:
            job()
        check_embeddings(client, expected)
        enter(spawn(*flags, "--port", victim.address.rpartition(":")[2]))
        admins[0] = on_victim = enter(AdminClient(victim.address))
        probe = partial(complete, client, False, user("Hello"), max_tokens=1)
        eventually(lambda: probe() and on_victim.journal)
        waiting = hold_one_of_each_on_both(threads, admins, jobs)
        for admin in admins:
            admin.release_stalls()
        for future in waiting:
            future.result()
        assert len(on_victim.journal) > len(jobs)
        assert {call.outcome for call in on_victim.journal} == {"finished"}
        check_embeddings(client, expected)

        with pytest.raises(openai.BadRequestError, match="store"):
            complete(client, False, user("Hello"), store=True)
        with pytest.raises(openai.BadRequestError, match="the limit is"):
            complete(client, True, user("a" * 100_000))
        with pytest.raises(openai.NotFoundError, match="gpt"):
            client.embeddings.create(model="gpt", input="One")
