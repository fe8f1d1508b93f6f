"""The real smg gateway on loopback, and the official OpenAI client in front of it."""

import contextlib
from types import SimpleNamespace

import openai

from examples import cluster

# `tiny` writes arbitrary bytes, and smg drops those that end a reply inside a character.
LETTERS = "[a-z]{200}"


def url(worker):
    return f"grpc://{worker.address}"


def openai_client(base_url):
    """Without retries, which would hide a failure."""
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=base_url, api_key="none", max_retries=0, timeout=60, http_client=transport
    )


@contextlib.contextmanager
def smg(*routing):
    """Yields `.openai`, and `.call(path, body)` for smg's own endpoints."""
    with (
        cluster.gateway(list(map(str, routing))) as gateway,
        openai_client(f"{gateway.url}/v1") as client,
    ):
        try:
            yield SimpleNamespace(openai=client, call=gateway.call)
        finally:
            gateway.process.kill()


def computed_tokens(server):
    """Read in this process, since the vLLM service has no field for it."""
    return server.worker.engine.load.computed_tokens


def user(text):
    return [{"role": "user", "content": text}]


def chat(gateway, text, *, regex=LETTERS, **options):
    """A greedy reply of 12 letters, unless `options` say otherwise."""
    # vLLM refuses several samples at temperature 0.
    temperature, top_k = (1, 1) if options.get("n", 1) > 1 else (0, None)
    extra = {"regex": regex, "top_k": top_k}
    options = {"temperature": temperature, "max_tokens": 12, "extra_body": extra, **options}
    return gateway.openai.chat.completions.create(model="tiny", messages=user(text), **options)


def direct_chat(client, text, **options):
    """What `chat` should give, from a SchedulerClient."""
    options = {"temperature": 0, "max_new_tokens": 12, "regex": LETTERS, **options}
    return client.chat(user(text), **options)
