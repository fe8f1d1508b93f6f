import asyncio
import base64
import random
import urllib.parse
from functools import partial

import pytest

from sglang_ref_server.worker import downloads, executors
from sglang_ref_server.worker.errors import CallError
from tests.support.servers import eventually
from tests.support.sites import ENDLESS, site
from tests.support.workers import in_event_loop, until

SLOW = [path for path in ENDLESS if path != "/redirect-to-file"]


def read(url, timeout_s=1000):
    return b"".join(downloads.fetch("urls", url, timeout_s))


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(downloads, "_SILENCE_SECONDS", 1000)


@pytest.mark.parametrize("path", SLOW)
def test_the_time_limit_covers_every_part_of_a_download(path):
    with site() as web:
        with pytest.raises(CallError, match=r"it took over 0\.03 s"):
            read(web.url + path, 0.03)
        eventually(lambda: not web.open)


@pytest.mark.parametrize("path", SLOW)
@in_event_loop
async def test_a_download_ends_with_its_caller(path):
    with site() as web:
        work = executors.Work(executors.Pool(1, "test"), partial(read, web.url + path))
        await until(lambda: web.open)
        work.cancel()
        await asyncio.gather(work.ended, until(lambda: not web.open))


def test_a_download_ends_when_its_site_falls_silent(monkeypatch):
    with site(b"data") as web:
        assert read(web.url) == b"data"
        monkeypatch.setattr(downloads, "_SILENCE_SECONDS", 0.03)
        with pytest.raises(CallError, match="timed out"):
            read(f"{web.url}/silent")


def test_the_body_of_a_redirect_is_not_read():
    with site(b"data") as web:
        assert read(f"{web.url}/redirect-to-file") == b"data"


def test_a_reply_that_is_cut_short_is_refused():
    with site(b"data", missing_bytes=1) as web, pytest.raises(CallError, match="broke off"):
        read(web.url)


@pytest.mark.parametrize("shift", range(3))
def test_an_escape_in_a_data_url_may_lie_anywhere(monkeypatch, shift):
    monkeypatch.setattr(downloads, "_UNQUOTED_CHARS", 7)
    data = b"a" * shift + random.Random(0).randbytes(300)
    for url in (
        f"data:,{urllib.parse.quote(data)}",
        f"data:;base64,{urllib.parse.quote(base64.b64encode(data), safe='')}",
    ):
        assert downloads.read_image_url("urls", url) == data
