"""The admin routes that need no tensors."""

import pytest

from sglang_scheduler import SchedulerClient
from tests.support.http import get, post
from tests.support.servers import eventually

GROUP = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
BROADCAST = {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]}
FLAT, NESTED, OUTCOME = "object", "error", "success"  # Each is the first key of an error's shape.


@pytest.fixture
def waiting(sim):
    """The stream of a request that waits in a paused engine."""
    post(sim, "/pause_generation", {"mode": "in_place"}).ok()
    with SchedulerClient(sim.address) as client, client.stream([5, 6], max_new_tokens=2) as stream:
        eventually(lambda: sim.admin.state().waiting == 1)
        yield stream


@pytest.mark.parametrize(
    ("path", "body", "aborts"),
    [
        ("/pause_generation", {}, True),
        ("/pause_generation", {"mode": "abort"}, True),
        ("/pause_generation", {"mode": "in_place"}, False),
        ("/pause_generation", {"mode": "retract"}, False),
        ("/update_weight_version", {"new_version": "default"}, True),
        ("/update_weight_version", {"new_version": "default", "abort_all_requests": False}, False),
    ],
    ids=str,
)
def test_requests_are_aborted_unless_the_body_says_otherwise(sim, waiting, path, body, aborts):
    post(sim, path, body).ok()
    state = sim.admin.state()
    assert state.is_paused and state.waiting == (not aborts)
    assert post(sim, "/continue_generation", {}).ok()["status"] == "ok"
    assert not sim.admin.state().is_paused


def test_a_version_is_set(sim):
    reply = post(sim, "/update_weight_version", {"new_version": "v2"}).ok()
    assert reply["success"] and reply["new_version"] == sim.admin.state().weight_version == "v2"
    sim.admin.set_weight_version("default")


def test_a_series_of_updates_opens_once(sim):
    steps = ["end", "begin", "begin", "end", "end"]
    replies = [post(sim, f"/{step}_weight_update", {}) for step in steps]
    assert [reply.status for reply in replies] == [400, 200, 400, 200, 400]
    assert [reply.json()["success"] for reply in replies] == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("tags", "released"),
    [(None, (True, True)), (["kv_cache"], (False, True)), (["cuda_graph"], (False, False))],
)
def test_memory_is_released_by_tag(sim, tags, released):
    for verb, expected in ("release", released), ("resume", (False, False)):
        assert post(sim, f"/{verb}_memory_occupation", {"tags": tags}).ok() is None
        state = sim.admin.state()
        assert (state.weights_released, state.kv_cache_released) == expected


@pytest.mark.parametrize("off", [None, 0, -1])
def test_steps_are_slowed_until_that_is_turned_off(sim, off):
    for given, delay_s in (3600, 3600), (off, 0):
        assert post(sim, "/slow_down", {"forward_sleep_time": given}).ok() is None
        assert sim.admin.state().settings["step_delay_s"] == delay_s


@pytest.mark.parametrize(
    ("path", "body", "field", "shape"),
    [
        ("/pause_generation", {"mode": "nap"}, "mode", FLAT),
        ("/pause_generation", None, "body", FLAT),
        ("/update_weight_version", {"new_version": 3}, "new_version", FLAT),
        ("/update_weight_version", {"new_version": "a,b"}, "new_version", OUTCOME),
        ("/update_weights_from_disk", {}, "model_path", FLAT),
        (
            "/update_weights_from_disk",
            {"model_path": "", "load_format": "pt"},
            "load_format",
            OUTCOME,
        ),
        ("/init_weights_update_group", GROUP | {"master_port": "x"}, "master_port", FLAT),
        ("/init_weights_update_group", GROUP | {"backend": "nccl"}, "backend", OUTCOME),
        ("/destroy_weights_update_group", {}, "group_name", OUTCOME),
        ("/begin_weight_update", {"selector": "draft"}, "selector", OUTCOME),
        ("/begin_weight_update", {"selector": "any"}, "selector", FLAT),
        ("/update_weights_from_distributed", BROADCAST | {"names": []}, "names", OUTCOME),
        ("/update_weights_from_distributed", BROADCAST | {"shapes": [1]}, "shapes[0]", FLAT),
        (
            "/update_weights_from_distributed",
            BROADCAST | {"load_format": "a"},
            "load_format",
            OUTCOME,
        ),
        ("/weights_checker", {"action": "guess"}, "action", OUTCOME),
        ("/release_memory_occupation", {"tags": ["all"]}, "tags", NESTED),
        ("/slow_down", {}, "forward_sleep_time", FLAT),
        ("/slow_down", {"forward_sleep_time": 3601}, "forward_sleep_time", NESTED),
        ("/load_lora_adapter", {"lora_name": "", "lora_path": "a"}, "lora_name", "rid"),
        ("/start_profile", {"merge_profiles": True}, "merge_profiles", NESTED),
    ],
    ids=str,
)
def test_a_bad_field_is_named_in_the_routes_shape(sim, path, body, field, shape):
    reply = post(sim, path, body)
    assert (reply.status, next(iter(reply.json()))) == (400, shape)
    assert (reply.json().get("error_message") or reply.message).startswith(field)


@pytest.mark.parametrize("path", ["/update_weights_from_tensor", "/update_weights_from_ipc"])
def test_handles_are_refused_unread_and_the_routes_that_work_are_named(sim, path):
    reply = post(sim, path, b"This is not even JSON.")
    assert reply.status == 400 and reply.json()["success"] is False
    assert "/update_weights_from_disk or /update_weights_from_distributed" in reply.message


def test_an_adapters_handles_are_refused_unread(sim):
    reply = post(sim, "/load_lora_adapter_from_tensors", b"This is not even JSON.")
    assert reply.status == 400 and "/load_lora_adapter " in reply.json()["error_message"]


def test_a_profile_that_cannot_start_gives_500_and_the_reason(sim):
    reply = get(sim, "/start_profile")
    assert (reply.status, reply.text) == (500, "sim has no model to profile\n")
