"""The commands of docs/guides/go-install.md, run in new projects and in a fork."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from tests.support import user_project
from tests.support.installing import GO_MODULE, copy_repository, run
from tests.support.paths import ROOT

PAGE = "guides/go-install.md"
FROM_GIT, FROM_CHECKOUT, _, FROM_FORK = user_project.blocks("sh", PAGE)
(PROGRAM,) = user_project.blocks("go", PAGE)
PRINTED = 'vllm {"role":"user","content":"Hello"}\n'
# It sorts after the other imports. The `.git` spares the test a web server for Go to ask.
FORK = "zz.invalid/Some-Team/fork.git"
FORK_MODULE = f"{FORK}/bindings/golang"
GENERATORS = os.environ.get("COMPILE_CACHE", str(ROOT / "build" / "generators"))


class Guard(BaseHTTPRequestHandler):
    """A proxy that sends Go on to the next one for other people's modules, and refuses the rest."""

    def do_GET(self):
        # Go asks for every prefix of a path, and spells a capital letter as "!" and a small one.
        asked = unquote(self.path).replace("!", "").split("/@")[0].lstrip("/") + "/"
        module = f"{GO_MODULE.lower()}/"
        ours = module.startswith(asked) or module in asked or ".invalid" in asked
        if ours or not self.path.startswith("/"):  # The latter is meant for a web server.
            self.server.refused.append(self.path)
            self.send_error(403)
        else:
            self.send_error(404)

    def do_CONNECT(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def guard():
    with ThreadingHTTPServer(("127.0.0.1", 0), Guard) as server:
        server.refused = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def go_env(name):
    return run("go", "env", name).strip()


def run_in_new_project(folder, commands, env, module=GO_MODULE):
    folder.mkdir(exist_ok=True)
    (folder / "main.go").write_text(PROGRAM.replace(GO_MODULE, module))
    return run("sh", "-ec", f"go mod init service\n{commands}", cwd=folder, env=env)


@pytest.fixture(scope="module")
def online(guard):
    """An environment in which Go can download only other people's modules."""
    return os.environ | {"GOPROXY": f"{guard.url},{go_env('GOPROXY')}", "GONOPROXY": "none"}


@pytest.fixture(scope="module")
def printed_from_checkout(online, tmp_path_factory):
    """This also brings the dependencies into the machine's module cache."""
    env = online | {"CHECKOUT": str(ROOT)}
    return run_in_new_project(tmp_path_factory.mktemp("project"), FROM_CHECKOUT, env)


@pytest.fixture
def offline(guard, printed_from_checkout, tmp_path):
    """The environment of a user who has a git configuration and a module cache of their own."""
    yield os.environ | {
        "GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig"),
        # Go reads this too, and wants a secure scheme. Whatever uses HTTPS meets the guard.
        "GIT_ALLOW_PROTOCOL": "file:https",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GOMODCACHE": str(tmp_path / "modules"),
        # With -trimpath, what was compiled from another module cache is used again.
        "GOFLAGS": "-modcacherw -trimpath",
        "GOPROXY": f"{guard.url},file://{go_env('GOMODCACHE')}/cache/download",
        "GOSUMDB": "off",
        **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], guard.url),
        **dict.fromkeys(["NO_PROXY", "no_proxy", "GONOPROXY", "GOPRIVATE"], ""),
    }
    shutil.rmtree(tmp_path / "modules", ignore_errors=True)
    assert guard.refused == []


@pytest.mark.interop
def test_a_new_project_gets_both_modules_from_a_checkout(printed_from_checkout, guard):
    assert (printed_from_checkout, guard.refused) == (PRINTED, [])


@pytest.mark.interop
def test_a_new_project_gets_both_modules_from_a_git_url(offline, tmp_path):
    repository = copy_repository(tmp_path / "repository")
    env = offline | {"URL": repository.as_uri()}
    assert run_in_new_project(tmp_path / "project", FROM_GIT, env) == PRINTED
    # The same commands update the project to a later commit.
    (repository / "README.md").write_text("Later")
    commit_all(repository)
    run("sh", "-ec", FROM_GIT.replace("go run .", ""), cwd=tmp_path / "project", env=env)
    commit = run("git", "rev-parse", "HEAD", cwd=repository)[:12]
    assert (tmp_path / "project" / "go.mod").read_text().count(f"-{commit}\n") == 2


def set_module(repository, module):
    return subprocess.run(
        ["make", "--silent", "set-module", f"MODULE={module}", f"PYTHON={sys.executable}"],
        cwd=repository,
        env=os.environ | {"COMPILE_CACHE": GENERATORS},
        capture_output=True,
        text=True,
    )


def commit_all(repository):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", *author, "commit", "-qam", "Change", cwd=repository)


def changes(repository):
    return run("git", "status", "--porcelain", cwd=repository)


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """A small repository whose stubs cannot be generated, so a move fails at its last step."""
    folder = tmp_path_factory.mktemp("broken")
    for name in ("Makefile", "scripts/set_module.py", "bindings/golang/go.mod", f"docs/{PAGE}"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    (folder / "compile.sh").write_text("#!/bin/sh\necho no generators >&2\nexit 3\n")
    (folder / "compile.sh").chmod(0o755)
    run("git", "init", "--quiet", folder)
    run("git", "add", "--all", cwd=folder)
    commit_all(folder)
    return folder


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("", "MODULE=git.example.org/team/fork"),
        ("fork", "host name"),
        ("https://a.invalid/fork", "no scheme"),
        ("git@a.invalid:fork", "no scheme, user or port"),
        ("a.invalid/fork/", "cannot have ''"),
        ("a.invalid/../fork", "cannot have '..'"),
        ("a.invalid/my 'fork", 'cannot have "my \'fork"'),
        ("a.invalid/internal/fork", "cannot have 'internal'"),
        ("a.invalid/aux", "disallowed as path element"),
        ("a.invalid/fork", "compile.sh failed:\nno generators"),
    ],
)
def test_a_bad_path_or_a_failed_step_changes_nothing(broken, module, cause):
    done = set_module(broken, module)
    assert done.returncode and cause in done.stderr and "Nothing was changed." in done.stderr
    assert changes(broken) == ""


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    repository = copy_repository(tmp_path_factory.mktemp("fork"))
    done = set_module(repository, FORK)
    assert done.returncode == 0, done.stderr
    commit_all(repository)
    return repository


def go_in_each_module(repository, command, env):
    modules = list(repository.glob("bindings/**/go.mod"))
    assert len(modules) > 1
    for module in modules:
        run("go", command, "./...", cwd=module.parent, env=env)


@pytest.mark.interop
def test_a_fork_keeps_no_trace_of_the_old_path_and_passes_its_checks(fork, online):
    assert subprocess.call(["git", "grep", "-lF", GO_MODULE], cwd=fork) == 1
    go_in_each_module(fork, "vet", online)
    assert run("gofmt", "-l", "bindings", cwd=fork) == ""
    run(fork / "compile.sh", "--check", env=os.environ | {"COMPILE_CACHE": GENERATORS})
    packages = os.pathsep.join(str(fork / "python" / name) for name in ("client", "server"))
    tests = ["tests/release/api/test_snapshot.py", "tests/release/test_go_docs.py"]
    run(sys.executable, "-m", "pytest", *tests, cwd=fork, env=os.environ | {"PYTHONPATH": packages})


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_fork_passes_all_its_go_tests(fork, online):
    go_in_each_module(fork, "test", online)


@pytest.mark.interop
def test_a_new_project_gets_a_fork_without_a_replace(fork, offline, tmp_path):
    hosted_at = f"https://{FORK.removesuffix('.git')}"
    run("git", "config", "--global", f"url.{fork.as_uri()}.insteadOf", hosted_at, env=offline)
    env = offline | {"FORK": FORK, "GOPRIVATE": FORK}
    assert run_in_new_project(tmp_path / "project", FROM_FORK, env, FORK_MODULE) == PRINTED


@pytest.mark.interop
def test_a_second_move_changes_nothing_and_a_move_back_restores_every_byte(fork, tmp_path):
    run("git", "clone", "--quiet", fork, tmp_path)
    for spelling in (FORK, FORK_MODULE):
        assert "already" in set_module(tmp_path, spelling).stdout
    assert changes(tmp_path) == ""
    assert set_module(tmp_path, GO_MODULE).returncode == 0
    assert run("git", "diff", "--name-only", "HEAD~", cwd=tmp_path) == ""
