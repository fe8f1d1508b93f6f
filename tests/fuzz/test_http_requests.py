"""On every HTTP route, any body gets an answer or a refusal, and leaves nothing held."""

import contextlib
import json
import logging
from functools import cached_property
from unittest import mock
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ref_server.front_end.ignored import IgnoredFields
from sglang_ref_server.front_end.ports import Ports
from sglang_ref_server.http.fields import Fields
from sglang_ref_server.http.route import Served
from sglang_ref_server.http.routes import routes
from sglang_scheduler import AdminClient
from tests.fuzz.bodies import EDGES, SEEDS, places_in, put, spoiled, steps_of
from tests.fuzz.messages import TEXT
from tests.support.http import post, request
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.thorough

SIM = {"model_path": "sim", "speculative_algorithm": "NGRAM", "enable_return_routed_experts": True}
SERVERS = [
    pytest.param(SIM, id="sim"),
    pytest.param(
        {"model_path": "sim", "is_embedding": True}, id="sim-embedding", marks=pytest.mark.thorough
    ),
    pytest.param({"model_path": "tiny", "threads": 1}, id="tiny", marks=pytest.mark.slow),
]
QUERIES = st.dictionaries(st.sampled_from(["include", "dp_rank", "format", "timeout"]), TEXT)
COMPUTING = ("/generate", "/v1/chat/completions", "/v1/completions")
ALIASES = ("/classify", "/v1/tokenize", "/v1/detokenize")


class Target:
    """A route, with one of its valid bodies."""

    def __init__(self, server, route, seed):
        self.server, self.path, self.seed = server, route.path, seed
        self.method = "POST" if "POST" in route.methods else route.methods[0]

    def __repr__(self):
        return f"{self.method} {self.path}"

    @cached_property
    def places(self):
        """The fields that the body has, and those that the route is seen to ask it for."""
        found, begin = set(places_in(self.seed)), Fields.__init__

        def watch(fields, values, within="", **options):
            class Watched(dict):
                def get(self, name, default=None):
                    found.add(steps_of(fields.path(name)))
                    return super().get(name, default)

            # OpenAI's routes make up a body for /generate, whose fields no caller can set.
            is_given = within or values.keys() <= {*self.seed, "rid"}
            begin(fields, Watched(values) if is_given else values, within, **options)

        with tidied(self.server), mock.patch.object(Fields, "__init__", watch):
            request(self.server, self.method, self.path, self.seed)
        return sorted(found, key=str)


@pytest.fixture(params=SERVERS)
def server(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A wild path leads nowhere else.
    flags = {"context_length": 1024, "max_total_tokens": 2048, "page_size": 4}
    flags |= {"http_port": 0, "enable_admin": True, "allowed_path": (str(tmp_path),)}
    with serve(**flags | request.param) as server, AdminClient(server.address) as server.admin:
        # Nothing may connect to an address that was made up.
        monkeypatch.setattr(server.worker.weights, "join_group", mock.AsyncMock())
        table = routes(Served(server.worker, 0, IgnoredFields(), Ports(0, None), None))
        assert SEEDS.keys() <= {route.path for route in table}
        server.targets = [
            Target(server, route, seed) for route in table for seed in SEEDS.get(route.path, [{}])
        ]
        yield server


@contextlib.contextmanager
def tidied(server):
    post(server, "/open_session", SEEDS["/open_session"][0] | {"session_id": "s"})
    try:
        yield
        post(server, "/close_session", {"session_id": "s"})
        load = server.worker.load
        eventually(lambda: not (load().open_requests or load().engine.used_tokens), 10)
    finally:
        server.admin.reset()


def strict(data):
    return json.loads(data, parse_constant=pytest.fail)


def check(path, reply):
    # Only a feature that the model lacks gets a status from 500, and nothing is a fault of ours.
    # SGLang answers 500 to a profile that is started or stopped out of turn.
    assert reply.status in (200, 400, 404, 501) or path.endswith("_profile"), reply.text
    assert "the server failed" not in reply.text
    kind = reply.headers.get_content_type()
    if kind == "text/event-stream":
        *events, done, rest = reply.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        values = [strict(event.removeprefix("data: ")) for event in events]
        assert not any("error" in value for value in values[:-1])
    elif kind == "application/json":
        strict(reply.data)
    assert reply.status == 200 or reply.data


@settings(max_examples=25)
@given(data=st.data())
def test_any_route(server, caplog, data):
    # These have most of the fields, so they get half of the calls.
    computing = [each for each in server.targets if each.path in COMPUTING]
    chosen = data.draw(st.sampled_from(computing if data.draw(st.booleans()) else server.targets))
    query = urlencode(data.draw(QUERIES)) if not chosen.seed else ""
    body = data.draw(spoiled(chosen.seed, chosen.places))
    caplog.clear()
    with tidied(server):
        check(chosen.path, request(server, chosen.method, f"{chosen.path}?{query}", body))
    assert [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR] == []


@pytest.mark.slow
@pytest.mark.parametrize("server", [SIM], ids=["sim"], indirect=True)
def test_each_field_with_each_edge_value(server):
    faults, seen = [], set()
    for each in server.targets:
        own = set(places_in(each.seed))
        for place in () if each.path in ALIASES else each.places:
            # `put` changes nothing if the seed lacks the object that would hold the field.
            is_reachable = len(place) == 1 or place[:-1] in own
            if place in own or (is_reachable and (each.path, place) not in seen):
                seen.add((each.path, place))
                with tidied(server):
                    faults += faults_at(server, each, place)
    assert not faults, "\n".join(faults)


def faults_at(server, target, place):
    for value in EDGES:
        put(body := json.loads(json.dumps(target.seed)), place, value)
        try:
            check(target.path, request(server, target.method, target.path, body))
        except AssertionError as error:
            yield f"{target.path} {place} = {value!r:.20}: {error!s:.150}"
