"""What `make engine` promises, with small programs in the place of the engines."""

import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from engines import install, start
from engines.launch import Launch
from engines.processes import EngineError
from engines.releases import RELEASES, Release
from tests.support.paths import DOCS, ROOT

# The listener is a grandchild in a process group of its own, as vLLM's engine core is.
LISTEN = """import os, socket, sys, time
os.setpgid(0, 0)
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("fired up")
time.sleep(300)"""


def listening(setting):
    command = ["sh", "-c", '"$@" & wait', "sh", sys.executable, "-c", LISTEN, str(setting.port)]
    return Launch(command, {}, ready="fired up")


def failing(setting):
    return Launch(["sh", "-c", 'echo "no flag $1"; exit 2', "sh", *setting.flags], {})


def lingering(setting):
    return Launch(["sh", "-c", "echo scheduler died; sleep 900"], {}, fatal="died")


FAKE = Release("fake", {"listening": listening, "failing": failing, "lingering": lingering})


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / FAKE.name).mkdir()
    monkeypatch.setattr(start, "FOLDER", tmp_path)
    monkeypatch.setattr(start, "install", lambda release: tmp_path / release.name)
    return str(tmp_path)


def test_an_interruption_ends_every_process(installed):
    with socket.socket() as connection:
        with pytest.raises(KeyboardInterrupt), start.start(FAKE, model=installed) as engine:
            host, port = engine.address.split(":")
            connection.connect((host, int(port)))
            raise KeyboardInterrupt
        with pytest.raises(ConnectionResetError):
            connection.recv(1)


def test_so_does_the_death_of_the_program_that_started_them(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    code = """import pathlib, sys; from engines.processes import run
apart = "import os, time; os.setpgid(0, 0); print('started', flush=True); time.sleep(900)"
run("sh", "-c", '"$@" & wait', "sh", sys.executable, "-c", apart, log=pathlib.Path(sys.argv[1]))"""
    command = [sys.executable, "-c", code, pipe]
    with subprocess.Popen(command, cwd=ROOT) as starter, pipe.open() as output:
        assert output.readline() == "started\n"
        starter.send_signal(signal.SIGKILL)
        assert output.read() == ""


def test_an_http_service_has_a_url_for_its_address(installed):
    with start.start(Release(FAKE.name, {"fake-http": listening}), model=installed) as engine:
        url = urlsplit(engine.address)
        assert url.scheme == "http"
        socket.create_connection((url.hostname, url.port)).close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "failing"}, r"(?s)fake ended before it was ready.*no flag --odd"),
        ({"protocol": "lingering"}, r"(?s)fake ended before it was ready.*scheduler died"),
        ({"protocol": "other"}, "fake serves listening and failing and lingering, not other"),
        ({"port": 65535}, "port 65535 and the one after it must both be free"),
        ({"model": "no/model"}, "the model no/model is no folder"),
    ],
)
def test_a_failed_start_says_why(installed, options, message):
    starting = start.start(FAKE, ["--odd"], **{"model": installed} | options)
    with pytest.raises(EngineError, match=message), starting:
        pass


def test_only_a_finished_install_of_the_same_pins_is_kept(tmp_path, monkeypatch):
    builds = []

    def build(home):
        builds.append(sorted(path.name for path in home.iterdir()))
        (home / "half-made").touch()
        if len(builds) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(install, "FOLDER", tmp_path / "engines")
    monkeypatch.setattr(install, "REQUIREMENTS", tmp_path)
    monkeypatch.setattr(install, "run", lambda *command, log: None)
    (tmp_path / "fake.txt").write_text("-r shared.txt\n")
    (tmp_path / "shared.txt").write_text("torch==1\n")
    release = Release("fake", {}, build)

    with pytest.raises(KeyboardInterrupt):
        install.install(release)
    install.install(release)
    install.install(release)
    assert builds == [[], []]
    (tmp_path / "shared.txt").write_text("torch==2\n")
    install.install(release)
    assert builds == [[], [], []]


@pytest.mark.parametrize("name", RELEASES)
def test_each_release_is_pinned_and_in_the_guide(name):
    pins = (install.REQUIREMENTS / f"{name}.txt").read_text().splitlines()
    assert name.replace("-", "==") in pins
    assert f"\n| `{name}` |" in (DOCS / "guides" / "engines.md").read_text()
