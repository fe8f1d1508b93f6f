import json

import pytest

from sglang_ref_server.config import StartupError
from tests.support import sglang_api
from tests.support.http import get, opened, post, request
from tests.support.servers import eventually, serve, spawn

PATH = "/hicache/storage-backend"
CONFIG = "hicache_storage_backend_extra_config_json"
BODY = {"input_ids": list(range(40, 80)), "sampling_params": {"max_new_tokens": 2}}
FROM_DISK = {"device": 0, "host": 0, "storage": 32, "storage_backend": "HiCacheFile"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    (folder / "file").touch()
    (folder / "link").symlink_to(tmp_path_factory.mktemp("outside"))
    with sglang_api.served(http_port=0, allowed_path=(str(folder),)) as server:
        server.folder = folder
        yield server


@pytest.fixture
def server(shared):
    yield shared
    post(shared, f"{PATH}/clear")
    shared.admin.reset()


def attach(server, **fields):
    return request(server, "PUT", PATH, {"hicache_storage_backend": "file", **fields})


def details(server, flush=True):
    if flush:
        assert post(server, "/flush_cache").status == 200
    return post(server, "/generate", BODY).ok()["meta_info"]["cached_tokens_details"]


def test_attach_use_clear_and_detach(server):
    detached = get(server, PATH).ok()
    assert detached["hicache_storage_backend"] is None
    assert details(server) is None
    config = json.dumps({"file_storage_path": str(server.folder / "a/b"), "max_size": "1.5M"})
    reply = attach(server, **{CONFIG: config}, hicache_write_policy="write_back")
    assert (reply.status, reply.text) == (200, "HiCache storage backend attached.\n")
    assert get(server, PATH).ok() == {
        "hicache_storage_backend": "file",
        "hicache_storage_backend_extra_config": config,
        "hicache_storage_prefetch_policy": "timeout",
        "hicache_write_policy": "write_back",
    }
    assert details(server) == FROM_DISK  # What was cached before the attachment is saved too.
    assert details(server, flush=False) == FROM_DISK | {"device": 32, "storage": 0}
    assert len(list((server.folder / "a/b").iterdir())) == 2
    assert post(server, f"{PATH}/clear").text == "Hierarchical cache storage backend cleared.\n"
    assert details(server) is None
    for _ in range(2):
        assert request(server, "DELETE", PATH).status == 200
    assert get(server, PATH).ok() == detached
    assert details(server, flush=False) == {"device": 32, "host": 0}


def test_sglang_api_v1_reports_the_disk(server):
    assert attach(server).status == 200
    details(server)
    post(server, "/flush_cache")
    meta = sglang_api.answer(server, BODY["input_ids"]).meta_info
    assert {key: getattr(meta.cached_tokens_details, key) for key in FROM_DISK} == FROM_DISK
    assert meta.cached_tokens == 32


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"hicache_storage_backend": "mooncake"}, "hicache_storage_backend: "),
        ({"hicache_storage_backend": None}, "hicache_storage_backend: is required"),
        ({"hicache_write_policy": "never"}, "hicache_write_policy: "),
        ({"hicache_storage_prefetch_policy": "never"}, "hicache_storage_prefetch_policy: "),
        ({CONFIG: "[]"}, "must be a JSON object"),
        ({CONFIG: '{"min_free_space": "1G"}'}, "'min_free_space' is not supported"),
        ({CONFIG: '{"max_size": "lots"}'}, "max_size: must be a size"),
        ({CONFIG: '{"max_size": 4095}'}, "max_size: must be at least 4096"),
        ({CONFIG: '{"file_storage_path": false}'}, "file_storage_path: must be a string"),
        ({CONFIG: '{"file_storage_path": 1}'}, "file_storage_path: must be a string"),
        ({CONFIG: '{"file_storage_path": "FOLDER/../other"}'}, "leads outside"),
        ({CONFIG: '{"file_storage_path": "FOLDER/link/pages"}'}, "leads outside"),
        ({CONFIG: '{"file_storage_path": "FOLDER/file"}'}, "file_storage_path: "),
    ],
)
def test_a_bad_attachment_is_refused_by_name(server, fields, problem):
    reply = attach(server, **json.loads(json.dumps(fields).replace("FOLDER", str(server.folder))))
    assert reply.status == 400 and problem in reply.text
    assert get(server, PATH).ok()["hicache_storage_backend"] is None


def test_a_second_attachment_may_change_only_the_policy(server):
    assert attach(server).status == attach(server, hicache_write_policy="write_back").status == 200
    assert get(server, PATH).ok()["hicache_write_policy"] == "write_back"
    assert "detach it first" in attach(server, **{CONFIG: '{"max_size": "1G"}'}).text


def test_a_busy_server_neither_attaches_nor_detaches(server):
    server.admin.pause(mode="in_place")
    with opened(server, "POST", "/generate", BODY):
        eventually(lambda: server.worker.engine.open_requests)
        for reply in (attach(server), request(server, "DELETE", PATH)):
            assert reply.status == 400 and "not idle" in reply.text


def test_without_an_allowed_path_there_is_no_tier(sim):
    for reply in (attach(sim), request(sim, "DELETE", PATH), post(sim, f"{PATH}/clear")):
        assert reply.status == 400 and "--allowed-path" in reply.text
    starting = serve("sim", hicache_storage_backend="file")
    with pytest.raises(StartupError, match="--allowed-path"), starting:
        pass


@pytest.mark.interop
def test_the_command_saves_its_pages_when_it_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path / "named"))
    flags = ["--model-path", "sim", "--http-port", 0, "--allowed-path", tmp_path]
    flags += ["--hicache-storage-backend", "file", "--hicache-write-policy", "write_back"]
    for expected in (None, FROM_DISK):
        with spawn(*flags) as process:
            assert details(process, flush=False) == expected
            process.terminate()
            assert process.wait() == 0
        assert len(list((tmp_path / "named").iterdir())) == 2
