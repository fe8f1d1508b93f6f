"""The official OpenAI client, unmodified, against our HTTP port."""

import asyncio
import enum

import openai
import pydantic
import pytest

from sglang_scheduler import AdminClient, SchedulerClient
from sglang_scheduler.script import Rule
from tests.support.gateway import LETTERS, direct_chat, user
from tests.support.servers import eventually, serve

# The client warns of SGLang's `metadata`, and of completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings", "ignore:deprecated")

KEY = "a-key"


class City(enum.Enum):
    OSLO = "Oslo"
    ROME = "Rome"


class Weather(pydantic.BaseModel):
    city: City
    in_celsius: bool


def settings(server):
    return {"base_url": f"{server.http_url}/v1", "api_key": KEY, "max_retries": 0, "timeout": 60}


def checked(reply):
    """The client builds its models unchecked. SGLang's `metadata` has a list, which they forbid."""
    type(reply).model_validate(reply.to_dict(warnings=False) | {"metadata": None})
    return reply


def client_of(server):
    return openai.OpenAI(**settings(server), http_client=openai.DefaultHttpxClient(trust_env=False))


@pytest.fixture(scope="module")
def shared():
    with (
        serve(http_port=0, enable_admin=True, api_key=KEY, served_model_name="tiny") as server,
        AdminClient(server.address, api_key=KEY) as server.admin,
        SchedulerClient(server.address, api_key=KEY) as server.direct,
        client_of(server) as server.openai,
    ):
        yield server


@pytest.fixture
def server(shared):
    yield shared
    shared.admin.reset()


@pytest.fixture
def chats(server):
    return server.openai.chat.completions


ASK = {"model": "tiny", "messages": user("Name a colour.")}
GREEDY = {"temperature": 0, "max_completion_tokens": 12, "extra_body": {"regex": LETTERS}}


def test_a_chat_is_the_same_whole_streamed_and_over_grpc(server, chats):
    direct = direct_chat(server.direct, "Name a colour.", logprobs=True, top_logprobs=3)
    (sample,) = direct.completions
    options = {**ASK, **GREEDY, "logprobs": True, "top_logprobs": 3}
    whole = checked(chats.create(**options))
    chunks = list(chats.create(**options, stream=True, stream_options={"include_usage": True}))
    choices = [choice for chunk in chunks for choice in checked(chunk).choices]
    text = "".join(choice.delta.content or "" for choice in choices)
    assert whole.choices[0].message.content == text == sample.text
    streamed = [each for choice in choices if choice.logprobs for each in choice.logprobs.content]
    for logprobs in (whole.choices[0].logprobs.content, streamed):
        assert [each.logprob for each in logprobs] == [each.logprob for each in sample.logprobs]
    assert (
        whole.usage.total_tokens == chunks[-1].usage.total_tokens == direct.usage.prompt_tokens + 12
    )
    assert [each.id for each in server.openai.models.list()] == ["tiny"]


def test_the_asynchronous_client_streams_several_samples(server):
    async def texts():
        transport, found = openai.DefaultAsyncHttpxClient(trust_env=False), ["", ""]
        async with openai.AsyncOpenAI(**settings(server), http_client=transport) as client:
            async for chunk in await client.chat.completions.create(**ASK, n=2, stream=True):
                found[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        return found

    server.admin.script(Rule(text=["röd", "blå"], interleave=[0, 1] * 5))
    assert asyncio.run(texts()) == ["röd", "blå"]


def test_a_reply_is_parsed_as_a_pydantic_model(chats):
    reply = chats.parse(**ASK, response_format=Weather, seed=1, logit_bias={"32": -50})
    assert isinstance(reply.choices[0].message.parsed, Weather)


def test_a_forced_call_is_parsed_from_a_stream(chats):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": {"32": -50}}
    with chats.stream(**ASK, tools=[openai.pydantic_function_tool(Weather)], **options) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Weather)


def test_an_agents_loop_hands_back_its_calls_and_their_results(server, chats):
    written = "".join(
        f'<tool_call>\n{{"name": "Weather", "arguments": {{"city": "{city}", "in_celsius": true}}}}'
        "\n</tool_call>"
        for city in ("Oslo", "Rome")
    )
    server.admin.script(
        Rule(prompt_contains="9 degrees", text="Go to Rome."),
        Rule(text=f"<think>Look it up.</think>{written}"),
    )
    options = {"model": "tiny", "tools": [openai.pydantic_function_tool(Weather)]}
    messages = user("Where is it warmer?")
    checked(chats.create(messages=messages, **options))
    assert all(map(checked, chats.create(messages=messages, **options, stream=True)))
    message = chats.parse(messages=messages, **options).choices[0].message
    assert message.reasoning_content == "Look it up."
    assert [each.function.parsed_arguments.city for each in message.tool_calls] == list(City)
    assert len({each.id for each in message.tool_calls}) == 2
    results = zip(message.tool_calls, ("2 degrees", "9 degrees"), strict=True)
    messages += [
        message,
        *({"role": "tool", "tool_call_id": c.id, "content": t} for c, t in results),
    ]
    assert chats.create(messages=messages, **options).choices[0].message.content == "Go to Rome."
    assert '{"city": "Rome", "in_celsius": true}' in server.admin.journal[-1].prompt


def test_completions_of_a_batch(server):
    prompts = ["One", "Two"]
    options = {"temperature": 0, "max_new_tokens": 5, "regex": LETTERS}
    expected = [server.direct.generate(each, **options).completions[0].text for each in prompts]
    options = {"model": "tiny", "temperature": 0, "max_tokens": 5, "extra_body": {"regex": LETTERS}}
    reply = checked(server.openai.completions.create(prompt=prompts, logprobs=2, **options))
    assert [each.text for each in reply.choices] == expected
    assert ["".join(each.logprobs.tokens) for each in reply.choices] == expected
    chunks = server.openai.completions.create(prompt=prompts[0], stream=True, **options)
    assert "".join(each.choices[0].text for each in chunks) == expected[0]


def test_errors_become_the_clients_own(server, chats):
    with pytest.raises(openai.BadRequestError, match="top_p"):
        chats.create(**ASK, top_p=2)
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").chat.completions.create(**ASK)
    server.admin.script(Rule(text="abcdef", error=500, message="on fire", fail_after_tokens=2))
    with pytest.raises(openai.APIError, match="on fire"):
        list(chats.create(**ASK, stream=True))


def test_closing_a_stream_frees_its_request(server, chats):
    server.admin.script(Rule(text="abcdef", stall_after_tokens=2))
    with chats.create(**ASK, stream=True) as stream:
        next(stream)
        server.admin.journal.wait_for(1, "stalled")
    eventually(lambda: server.admin.journal[0].outcome == "cancelled")


@pytest.mark.parametrize("form", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings(form):
    with serve(is_embedding=True, http_port=0) as server, client_of(server) as client:
        reply = client.embeddings.create(model="tiny", input=["One", "Two"], encoding_format=form)
        with SchedulerClient(server.address) as direct:
            expected = [direct.embed(each) for each in ("One", "Two")]
    assert [each.embedding for each in checked(reply).data] == expected
