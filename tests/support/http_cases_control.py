"""The recorded cases of the routes that describe a server or change it.

Each case leaves the server with the weights and the version that it had.
"""

import contextlib
import re
import socket
from datetime import timedelta

from tests.support import http
from tests.support.http_cases_generate import SCORED, body, flush
from tests.support.http_recording import kind_of, loosely

# Each program lists its own flags and metrics. Gateways, trainers and clients read these.
SETTINGS = (
    *("model_path", "tokenizer_path", "served_model_name", "weight_version", "dtype", "status"),
    *("context_length", "max_total_num_tokens", "max_req_input_len", "page_size", "is_embedding"),
    *("skip_tokenizer_init", "disaggregation_mode", "dp_size", "tp_size", "pp_size"),
    "incremental_streaming_output",
)
METRICS = (
    *("num_running_reqs", "num_queue_reqs", "num_used_tokens", "token_usage", "cache_hit_rate"),
    *("gen_throughput", "prompt_tokens_total", "generation_tokens_total", "num_requests_total"),
    *("time_to_first_token_seconds", "e2e_request_latency_seconds"),
)
LONG = {"max_new_tokens": 1500, "ignore_eos": True}
NORM, WIDTH = "model.norm.weight", 576
_CUT_SHORT = loosely("text", "output_ids", "completion_tokens", "end")


def information(caller):
    def settings(info):
        return {name: info[name] for name in SETTINGS if name in info}

    for name in ("health", "health_generate", "ready", "ping", "model_info", "get_model_info"):
        caller.get(name, f"/{name}")
    for name in ("server_info", "get_server_info"):
        caller.get(name, f"/{name}", keep=settings)
    caller.get("models", "/v1/models")
    caller.get("one-model", "/v1/models/served")
    caller.get("unknown-model", "/v1/models/absent")
    caller.aside("POST", "/generate", body({"max_new_tokens": 2}))
    caller.get("loads", "/v1/loads", keep=kind_of)


def metered(caller):
    def metrics(page):
        kinds = dict(re.findall(r"(?m)^# TYPE sglang:(\w+) (\w+)", page))
        return {name: kinds[name] for name in METRICS if name in kinds}

    caller.post("classify", "/classify", {"text": "A fine day."})
    caller.get("metrics", "/metrics", keep=metrics)


def description(caller):
    caller.get("model_info", "/model_info")
    caller.get("models", "/v1/models")


def keys(caller):
    caller.post("pause", "/pause_generation", {}, with_key=False)
    caller.post("flush", "/flush_cache", with_key=False)
    caller.post("generate", "/generate", body({"max_new_tokens": 1}), with_key=False)


@contextlib.contextmanager
def running(caller, name, keep=_CUT_SHORT):
    """Stores the last event of a long stream, which has begun. The block must end it."""
    flush(caller)
    sent = body(LONG, rid=name, stream=True)
    with http.stream(caller.url, "/generate", sent) as events:
        last = next(events)
        yield
        *_, last = last, *events
    caller.note(name, "/generate", sent, keep(last))


def aborts(caller):
    caller.get("flush", "/flush_cache")
    caller.post("flush-by-post", "/flush_cache")
    caller.post("unknown", "/abort_request", {"rid": "absent"})
    with running(caller, "victim"):
        caller.post("same-rid", "/generate", body(rid="victim"))
        caller.post("flush-while-busy", "/flush_cache")
        caller.post("by-rid", "/abort_request", {"rid": "victim"})
    with running(caller, "one-of-all"):
        caller.post("all", "/abort_request", {"abort_all": True})


def pauses(caller):
    with running(caller, "victim"):
        caller.post("abort", "/pause_generation", {})
    held = caller.begin("held", "POST", "/generate", body({"max_new_tokens": 1}, text="Once"))
    caller.post("continue", "/continue_generation", {})
    held.result()
    for mode in ("in_place", "retract"):
        with running(caller, f"paused-{mode}"):
            caller.post(mode, "/pause_generation", {"mode": mode})
            caller.post(f"flush-{mode}", "/flush_cache")
            caller.aside("POST", "/continue_generation", {})
            caller.aside("POST", "/abort_request", {"abort_all": True})
    caller.post("unknown-mode", "/pause_generation", {"mode": "nap"})
    caller.post("continue-while-running", "/continue_generation", {})
    caller.post("slow-down", "/slow_down", {"forward_sleep_time": 0.01})
    caller.post("speed-up", "/slow_down", {"forward_sleep_time": None})


def versions(caller):
    # On SGLang the abort races the new version, so the victim may have either.
    with running(caller, "victim", lambda last: last["meta_info"]["finish_reason"]):
        caller.post("set", "/update_weight_version", {"new_version": "v1"})
    flush(caller)
    caller.post("generate", "/generate", body({"max_new_tokens": 1}))
    caller.post("number", "/update_weight_version", {"new_version": 2})
    back = {"new_version": "default", "abort_all_requests": False}
    caller.post("without-aborting", "/update_weight_version", back)


def weights(caller):
    read = "/get_weights_by_name"
    caller.post("vector", read, {"name": NORM, "truncate_size": 3})
    caller.post(
        "matrix", read, {"name": "model.layers.0.self_attn.k_proj.weight", "truncate_size": 2}
    )
    caller.post("unknown", read, {"name": "absent"})
    for action in ("snapshot", "compare", "checksum", "absent"):
        caller.post(f"checker-{action}", "/weights_checker", {"action": action}, keep=_of_a_few)
    # Outside an update, the engine refuses this before it would unpickle anything.
    caller.post("from-tensor", "/update_weights_from_tensor", {"serialized_named_tensors": [""]})


def _of_a_few(reply):
    """A checksum is each program's own, and there is one for each of hundreds of tensors."""
    if isinstance(reply, dict):
        return (
            kind_of(reply[NORM]) if NORM in reply else {k: _of_a_few(v) for k, v in reply.items()}
        )
    return list(map(_of_a_few, reply)) if isinstance(reply, list) else kind_of(reply)


def from_disk(caller):
    update = "/update_weights_from_disk"
    caller.post("no-path", update, {})
    caller.post("empty-folder", update, {"model_path": "<scratch>"})
    caller.post("update", update, {"model_path": "<trained>", "weight_version": "v2"})
    caller.post("generate", "/generate", body(**SCORED))
    caller.get("model_info", "/model_info", keep=lambda info: info["weight_version"])
    caller.post("back", update, {"model_path": "<model>", "weight_version": "default"})


def by_group(caller):
    import torch

    def update(name, tensor, version):
        sent = described | {"weight_version": version}
        pending = caller.begin(name, "POST", "/update_weights_from_distributed", sent)
        group.broadcast([tensor]).wait()
        pending.result()

    named = {"group_name": "trainer"}
    described = named | {"names": [NORM], "dtypes": ["float32"], "shapes": [[WIDTH]]}
    read = {"name": NORM, "truncate_size": WIDTH}
    original = torch.tensor(caller.aside("POST", "/get_weights_by_name", read).ok())
    listener = socket.create_server(("127.0.0.1", 0))
    caller.places["<port>"] = listener.getsockname()[1]
    meeting = {"master_address": "127.0.0.1", "master_port": "<port>", "backend": "gloo"}
    meeting |= named | {"rank_offset": 1, "world_size": 2}
    joining = caller.begin("init", "POST", "/init_weights_update_group", meeting)
    group = _trainers_group(listener, named["group_name"])
    joining.result()

    caller.post("end-without-a-begin", "/end_weight_update", {})
    caller.post("begin", "/begin_weight_update", {})
    caller.post("begin-twice", "/begin_weight_update", {})
    update("update", original / 4, "v3")
    caller.post("end", "/end_weight_update", {})
    caller.post("generate", "/generate", body(**SCORED))
    caller.aside("POST", "/begin_weight_update", {})
    update("back", original, "default")
    caller.aside("POST", "/end_weight_update", {})
    caller.post("destroy", "/destroy_weights_update_group", named)
    caller.post("destroy-unknown", "/destroy_weights_update_group", named)
    caller.post("update-without-a-group", "/update_weights_from_distributed", described)


def _trainers_group(listener, name):
    """Rank 0, built from torch's parts, since its own store would listen on every interface."""
    import torch.distributed as dist

    (host, port), timeout = listener.getsockname(), timedelta(seconds=120)
    store = dist.TCPStore(host, port, 2, True, timeout, master_listen_fd=listener.detach())
    for prefix in (name, f"{name}/", "cpu/"):
        store = dist.PrefixStore(prefix, store)
    options = dist.ProcessGroupGloo._Options()
    options._timeout = timeout
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    return dist.ProcessGroupGloo(store, 0, 2, options)


def adapters(caller):
    adapter, chat = {"lora_name": "mine", "lora_path": "<adapter>"}, "/v1/completions"
    caller.post("load", "/load_lora_adapter", adapter)
    caller.post("load-twice", "/load_lora_adapter", adapter)
    caller.post(
        "load-an-empty-folder", "/load_lora_adapter", {"lora_name": "x", "lora_path": "<scratch>"}
    )
    caller.post("generate", "/generate", body(lora_path="mine", **SCORED))
    asked = {"prompt": "Once", "temperature": 0, "max_tokens": 1, "logprobs": 1}
    caller.post("in-the-models-name", chat, asked | {"model": "served:mine"})
    caller.get("models", "/v1/models")
    caller.post("unload", "/unload_lora_adapter", {"lora_name": "mine"})
    caller.post("unload-unknown", "/unload_lora_adapter", {"lora_name": "absent"})


def profiles(caller):
    caller.post(
        "start",
        "/start_profile",
        {"output_dir": "<profiles>", "activities": ["CPU"], "with_stack": False},
    )
    caller.post("stop", "/stop_profile")
    caller.post("stop-twice", "/stop_profile")


def corpora(caller):
    """These are refusals, since SGLang's n-gram speculation needs a kernel that a CPU lacks."""
    corpus = {"corpus_id": "tales", "documents": ["Once upon a time", "The end."]}
    caller.post("add", "/add_external_corpus", corpus)
    caller.get("list", "/list_external_corpora")
    caller.post("remove", "/remove_external_corpus", {"corpus_id": "tales"})
    caller.post("remove-without-an-id", "/remove_external_corpus", {})


def disk_cache(caller):
    """So are most of these, since SGLang's hierarchical cache registers its memory with CUDA."""
    path = "/hicache/storage-backend"
    caller.get("status", path)
    caller.send("attach-an-unknown-kind", "PUT", path, {"hicache_storage_backend": "absent"})
    caller.send("attach-nothing", "PUT", path, {})
    caller.send("detach", "DELETE", path)
    caller.post("clear", f"{path}/clear")
