"""Our HTTP port answers the recorded requests as SGLang did, but for the listed differences."""

import re
from fnmatch import fnmatchcase

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from sglang_ref_server.http.route import Served
from sglang_ref_server.http.routes import routes
from tests.interop.http_differences import DELIBERATE, NOT_RECORDED
from tests.support import http_recording
from tests.support.checkpoints import hub_folder
from tests.support.http_setups import SETUPS
from tests.support.paths import DOCS
from tests.support.recorded_differences import differences
from tests.support.servers import serve

KEY = "secret"
GLOBS = [glob for each in DELIBERATE for glob in each.places]
_SENTENCES = ("message", "error", "detail", "error_message")


def every_exchange():
    return [each for setup in SETUPS.values() for each in http_recording.read(setup.path)]


def in_substance(value):
    """Our sentences are our own, so this keeps only where one stands."""
    if isinstance(value, list):
        return list(map(in_substance, value))
    if not isinstance(value, dict):
        # A bare 0.0 would pass for an absent key, as it must in protobuf.
        return [value] if isinstance(value, float) else value
    sentences = (*_SENTENCES, "body") if value.get("type") == "text/plain" else _SENTENCES
    return {
        key: "a sentence" if key in sentences and isinstance(each, str) else in_substance(each)
        for key, each in value.items()
    }


def lines_of(real, ours):
    """Yields the place of each difference, without indexes, and a line about it."""
    if real["status"] == ours["status"]:
        lines = differences(in_substance(real), in_substance(ours), free=())
    else:
        lines = [f"status: expected {real['status']}, found {ours['status']} {ours['body']}"]
    for line in lines:
        path = re.sub(r"\[\d+\]", "", line.partition(":")[0])
        yield f"{real['name']} {path}", f"{real['name']} {line}"


def replayed(setup, scratch):
    places = setup.prepare(hub_folder(setup.model), scratch)
    access = {"enable_admin": True, "admin_api_key": KEY}
    allowed = str(scratch), HF_HUB_CACHE
    settings = {"http_port": 0, "allowed_path": allowed, **access, **setup.server_settings}
    with serve(places["<model>"], **settings) as server:
        return setup.play(server.http_url, KEY, places)


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_we_answer_as_sglang_did(setup, tmp_path):
    recorded, found = http_recording.read(setup.path), replayed(setup, tmp_path)

    asked = [[(each["name"], each["request"]) for each in side] for side in (found, recorded)]
    assert asked[0] == asked[1], "The cases have changed, and need a fresh recording."
    lines = [each for pair in zip(recorded, found, strict=True) for each in lines_of(*pair)]
    unlisted = [line for place, line in lines if not any(fnmatchcase(place, g) for g in GLOBS)]
    assert not unlisted, "\n" + "\n".join(unlisted)
    ours = [glob for glob in GLOBS if is_about(glob, recorded)]
    assert [g for g in ours if not any(fnmatchcase(place, g) for place, _ in lines)] == []


def is_about(glob, exchanges):
    return any(fnmatchcase(each["name"], glob.partition(" ")[0]) for each in exchanges)


@pytest.mark.parametrize("difference", DELIBERATE, ids=lambda each: each.words)
def test_each_difference_is_of_a_recorded_exchange_and_in_the_docs(difference):
    assert [glob for glob in difference.places if not is_about(glob, every_exchange())] == []
    page = (DOCS / difference.page).read_text("utf-8")
    section = re.search(r"(?ms)^#+ Differences from SGLang$(.*?)(?=^## |\Z)", page)
    assert difference.words in " ".join(section[1].split())


def test_every_route_has_a_recorded_exchange_or_a_reason():
    sent = [(each["request"]["method"], each["request"]["path"]) for each in every_exchange()]

    def is_recorded(route):
        pattern = re.sub(r"\{.*?\}", ".+", route.path)
        return any(method in route.methods and re.fullmatch(pattern, path) for method, path in sent)

    with serve("sim", enable_admin=True) as server:
        served = routes(Served(server.worker, 0, None, None, bytes))
    assert {route.path for route in served if not is_recorded(route)} == NOT_RECORDED.keys()
