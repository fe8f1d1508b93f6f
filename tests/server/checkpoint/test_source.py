"""Hub models, fetched by the hub's own library from a small hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from sglang_ref_server import memory
from sglang_ref_server.assemble import Assembler
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.dry_run import report
from sglang_scheduler.text import Tokenizer
from tests.support import tokenizer_folders as folders
from tests.support.checkpoints import edit_json
from tests.support.gguf_files import tiny_gguf

NAME = "some/model"
OLD, NEW = "a" * 40, "b" * 40
INDEX = "model.safetensors.index.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.wfile.write(self.do_HEAD(form["paths"]))

    def do_HEAD(self, only=None):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        parts = path.partition(f"/{NAME}")[2].strip("/").split("/", 2)
        verb, revision, member = (*parts, "", "")[:3]
        commit = hub.refs.get(revision or "main", revision)
        files = hub.commits.get(commit, {})
        if verb == "resolve":
            body = files.get(member)
            if span := self.headers["Range"]:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
        elif verb in ("tree", "paths-info"):
            entries = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": "0"}
                for n in only or files
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        is_found = files and body is not None
        body = body if is_found else b""
        self.send_response(200 if is_found else 404)
        if not is_found:
            self.send_header("X-Error-Code", "EntryNotFound" if files else "RevisionNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def publish(folder, commit=OLD, ref="main"):
        paths = filter(lambda path: path.is_file(), folder.rglob("*"))
        hub.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        hub.refs[ref] = commit

    hub = SimpleNamespace(refs={}, commits={}, asked=[], publish=publish)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, url = hub, f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield hub
        server.shutdown()


def load(model_path=NAME, **flags):
    config = ServerConfig(model_path=str(model_path), device="cpu", **flags)
    return Assembler(config).build(config)[1]


def words(folder, eos=7):
    folders.write("templates", folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    return folder


@pytest.mark.parametrize("who", ["client", "server"])
def test_a_partial_cache_is_completed_from_its_own_commit_once(hub, tmp_path, who):
    def tokenizer():
        if who == "client":
            return Tokenizer.load(NAME)
        deployment = load("sim", tokenizer_path=NAME)
        assert deployment.metadata.eos_token_ids == (7, 258)
        return deployment.tokenizer

    hub.publish(words(tmp_path / "old"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    hub.publish(words(tmp_path / "new", eos=8), NEW)
    for _ in ("partial", "complete"):
        hub.asked.clear()
        assert (
            tokenizer().render_chat(folders.MESSAGES, tools=folders.TOOLS).startswith("for tools")
        )
        # Older releases of the hub's library keep no listing.
        shutil.rmtree(tmp_path / "cache" / "models--some--model" / "trees", ignore_errors=True)
    assert hub.asked == []


def test_without_the_hub_a_partial_cache_serves_with_a_warning(hub, tmp_path, monkeypatch, caplog):
    hub.publish(words(tmp_path / "model"))
    huggingface_hub.hf_hub_download(NAME, "tokenizer.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Tokenizer.load(NAME).encode("a") == [97]
    assert "may lack files" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.snapshot_download(NAME, allow_patterns=["tokenizer.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Tokenizer.load(NAME).encode("a") == [97]
    assert "additional_chat_templates/tool_use.jinja" in caplog.text


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama-sharded-f16"), tmp_path / "model")


def test_a_revision_and_the_shards_that_its_index_names(hub, model):
    hub.publish(model)
    index = (model / INDEX).read_text().replace('"model-0', '"part[1]-0')
    (model / INDEX).write_text(index)
    for path in model.glob("model-0*"):
        path.rename(path.with_name(path.name.replace("model-", "part[1]-")))
    (model / "model-unused.safetensors").write_bytes(b"")
    edit_json(model / "generation_config.json", {"eos_token_id": 7})
    hub.publish(model, NEW, "v2")
    for revision in ("v2", NEW):
        deployment = load(revision=revision)
        assert deployment.metadata.eos_token_ids == (258, 7)
        assert deployment.tokenizer_path.endswith(NEW)
    assert not [path for path in hub.asked if "unused" in path or OLD in path]
    with pytest.raises(StartupError, match="Hugging Face Hub failed"):
        load(revision="v3")
    with pytest.raises(StartupError, match="--revision is for a hub model"):
        load(model, revision="v2")


def test_a_cached_commit_without_weights_gives_way_to_the_newest(hub, model):
    hub.publish(model)
    del hub.commits[OLD][INDEX]
    huggingface_hub.hf_hub_download(NAME, "config.json")
    edit_json(model / "config.json", {"max_position_embeddings": 300})
    hub.publish(model, NEW)
    assert load().context_length == 300


@pytest.mark.thorough
def test_a_gguf_file_is_chosen_as_sglang_does_and_fetched_alone(hub, tmp_path):
    tiny_gguf(tmp_path / "repo" / "tiny-Q8_0.gguf")
    hub.publish(tmp_path / "repo")
    deployment = load()
    assert Tokenizer.load(deployment.tokenizer_path).encode("a") == [97]

    tiny_gguf(tmp_path / "repo" / "big" / "tiny-F16.gguf", "F16", tensors_per_file=12)
    tiny_gguf(tmp_path / "repo" / "tiny-Q4_0.gguf", "Q4_0")
    hub.publish(tmp_path / "repo", NEW, "more")
    with pytest.raises(StartupError, match=r"has 3 GGUF models; add /FILE.gguf or :TYPE"):
        load(revision="more")
    assert load(f"{NAME}:f16", revision="more").backend["dtype"] == "float16"
    chosen = load(f"{NAME}/tiny-Q8_0.gguf", revision="more").capabilities.weights
    assert chosen.checksum() == deployment.capabilities.weights.checksum()
    assert not list((tmp_path / "cache").rglob("*Q4_0*"))


@pytest.mark.thorough
def test_a_gguf_model_is_refused_from_its_header_before_it_is_fetched(hub, tmp_path):
    tiny_gguf(tmp_path / "repo" / "tiny.gguf", metadata={"llama.attention.clamp_kqv": 8.0})
    hub.publish(tmp_path / "repo")
    with pytest.raises(StartupError, match="clamp_kqv is a setting that is not served"):
        load()
    assert not list((tmp_path / "cache").rglob("*.gguf"))


def fetched(hub):
    return {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}


def dry_run():
    return list(report(ServerConfig(model_path=NAME, device="cpu", dry_run=True)))


def test_a_dry_run_asks_for_no_weights(hub, model):
    hub.publish(model)
    assert f"\n{NAME} will be served." in dry_run()
    assert "tokenizer.json" in fetched(hub)
    assert not any("safetensors" in name for name in fetched(hub))


def test_an_impersonation_asks_for_no_weights(hub, model):
    hub.publish(model)
    deployment = load("sim", sim_model=NAME)
    assert (deployment.served_model_name, deployment.tokenizer_path) == (NAME, NAME)
    assert {"config.json", "tokenizer.json"} <= fetched(hub)
    assert not any("safetensors" in name for name in fetched(hub))


def test_a_dry_run_sees_that_there_are_only_pickles(hub, model):
    hub.publish(model)
    files = hub.commits[OLD]
    hub.commits[OLD] = {name.replace("safetensors", "bin"): data for name, data in files.items()}
    with pytest.raises(StartupError, match=r"has no model\.safetensors.*never pickles"):
        dry_run()
    assert not any(".bin" in name for name in fetched(hub))


def test_a_model_that_cannot_fit_is_refused_before_its_download(hub, model, monkeypatch):
    hub.publish(model)
    monkeypatch.setattr(memory, "available_bytes", lambda: 2048)
    with pytest.raises(StartupError, match=r"does not fit: .* KiB, but cpu has 2\.0 KiB free; try"):
        load()
    assert not any("safetensors" in name for name in fetched(hub))


@pytest.mark.thorough
def test_a_dry_run_reads_only_the_header_of_a_gguf_file(hub, tmp_path):
    tiny_gguf(tmp_path / "repo" / "tiny-Q8_0.gguf")
    hub.publish(tmp_path / "repo")
    assert any("GGUF Q8_0" in line for line in dry_run())
    assert not list((tmp_path / "cache").rglob("*.gguf"))
