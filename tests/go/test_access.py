"""Keys, TLS and mutual TLS in both SDKs and the command line, against the real server."""

import asyncio
import subprocess

import pytest
import trustme
from click.testing import CliRunner

from sglang_ref_server.testing import Server
from sglang_scheduler import (
    AdminClient,
    AsyncAdminClient,
    AsyncSchedulerClient,
    SchedulerClient,
    ServerError,
    Tls,
)
from sglang_scheduler.cli import main

KEY, WRONG_KEY = "sesame-right", "sesame-wrong"
SHORT = {"max_new_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca")
    for name, host in (("server", "127.0.0.1"), ("client", "client.test")):
        issued = authority.issue_cert(host)
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}-cert")
        issued.private_key_pem.write_to_path(folder / f"{name}-key")
    return folder


@pytest.fixture(scope="module")
def servers(pems):
    flags = {"tls_cert": pems / "server-cert", "tls_key": pems / "server-key", "api_key": KEY}
    tls = Tls(ca_file=pems / "ca", cert_file=pems / "client-cert", key_file=pems / "client-key")
    with (
        Server(**flags) as one_way,
        Server(**flags, tls_client_ca=pems / "ca", client_tls=tls) as mutual,
    ):
        yield {"tls": one_way, "mutual": mutual}


TRUST = {"ca": "ca"}
IDENTITY = {"ca": "ca", "cert": "client-cert", "key": "client-key"}
CASES = {
    "tls": ("tls", TRUST, KEY, "OK"),
    "mutual": ("mutual", IDENTITY, KEY, "OK"),
    "no key": ("tls", TRUST, None, "UNAUTHENTICATED"),
    "wrong key": ("mutual", IDENTITY, WRONG_KEY, "UNAUTHENTICATED"),
    "no certificate": ("mutual", TRUST, KEY, "UNAVAILABLE"),
    "unknown authority": ("tls", {"ca": "other-ca"}, KEY, "UNAVAILABLE"),
}


class Case:
    def __init__(self, server, files, key, code):
        self.address, self.code = server.address, code
        self.options = {"api_key": key, "tls": Tls(**{f"{k}_file": v for k, v in files.items()})}
        self.flags = [f"--target={self.address}", *(f"--tls-{k}={v}" for k, v in files.items())]
        self.flags += [f"--api-key={key}"] if key else []


@pytest.fixture(params=CASES)
def case(request, servers, pems, monkeypatch):
    monkeypatch.delenv("SGLANG_API_KEY", raising=False)
    server, files, key, code = CASES[request.param]
    return Case(servers[server], {kind: pems / name for kind, name in files.items()}, key, code)


def code_of(call):
    try:
        call()
    except ServerError as error:
        assert "sesame" not in f"{error} {error!r}"
        return error.code.name
    return "OK"


def test_python(case, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", KEY)  # The library does not read it.

    async def generate():
        async with AsyncSchedulerClient(case.address, max_retries=0, **case.options) as client:
            await client.generate("Hi", **SHORT)

    async def read_journal():
        async with AsyncAdminClient(case.address, **case.options) as admin:
            await admin.journal.read()

    with (
        SchedulerClient(case.address, max_retries=0, **case.options) as client,
        AdminClient(case.address, **case.options) as admin,
    ):
        assert code_of(client.protocol) == case.code
        assert code_of(lambda: client.generate("Hi", **SHORT)) == case.code
        assert code_of(admin.journal.read) == case.code
        assert "sesame" not in f"{client!r} {admin!r}"
    assert code_of(lambda: asyncio.run(generate())) == case.code
    assert code_of(lambda: asyncio.run(read_journal())) == case.code


def test_go(case, go_clients):
    lines = subprocess.check_output([go_clients, *case.flags], text=True).splitlines()
    assert [line.split()[0].upper() for line in lines] == [case.code] * 3
    assert "sesame" not in "".join(lines)


def test_the_command_line(case):
    result = CliRunner().invoke(main, ["info", *case.flags])
    assert result.exit_code == (case.code != "OK"), result.output
    assert case.code == "OK" or case.code in result.output
    assert "sesame" not in result.output


@pytest.mark.parametrize(
    "command",
    [["generate", "Hi", "--max-new-tokens=2"], ["check", "--only=info"], ["info", "--help"]],
)
def test_commands_read_the_key_from_the_environment(servers, pems, command):
    flags = [f"--target={servers['tls'].address}", f"--tls-ca={pems / 'ca'}"]
    result = CliRunner().invoke(main, [*command, *flags], env={"SGLANG_API_KEY": KEY})
    assert result.exit_code == 0, result.output
    assert KEY not in result.output


def test_a_test_servers_own_clients_get_in_or_say_what_they_lack(servers):
    assert servers["mutual"].client().generate("Hi", **SHORT).usage.completion_tokens == 2
    assert servers["mutual"].journal[-1].prompt == "Hi"
    assert KEY not in f"{servers['mutual'].journal[-1]!r} {servers['mutual'].log}"
    with pytest.raises(ValueError, match="client_tls"):
        servers["tls"].client()


@pytest.mark.parametrize("key", ["", "sesame\n", "sesamé", b"sesame"])
def test_a_malformed_key_is_refused_and_not_shown(key):
    with pytest.raises(ValueError, match=r"^api_key must be printable ASCII text, and not empty$"):
        SchedulerClient("127.0.0.1:1", api_key=key)
