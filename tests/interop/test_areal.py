"""AReaL's SGLang client, unmodified, through rollouts, a pause and two kinds of weight update."""

import json
import os
import sys

import pytest

from sglang_ref_server.testing import Server
from tests.support.installing import UV, run
from tests.support.oracle import TOLERANCE, Oracle, largest_error
from tests.support.paths import ROOT
from tests.support.training import trained

# AReaL requires whole agent frameworks. Its client imports only these, and what the tests have.
ALONE = ("areal==1.0.4", "torchdata", "hydra-core==1.4.0.dev1", "omegaconf==2.4.0.dev2")
WITH_REQUIREMENTS = (
    *("aiofiles", "colorama", "colorlog", "einops", "flask", "httpx", "lark", "numba"),
    *("orjson", "pybase64", "ray", "tenacity", "uvloop"),
)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("areal")
    install = UV, "pip", "install", "-q", "--python", sys.executable, "--target", folder
    run(*install, *WITH_REQUIREMENTS)
    # These are pure Python, though AReaL names only two versions of it.
    run(*install, "--no-deps", "--python-version", "3.12", *ALONE)
    return folder


def test_rollouts_have_the_logprobs_of_the_weights_that_made_them(libraries, checkpoint, tmp_path):
    folders = [checkpoint("llama"), tmp_path / "1", tmp_path / "2"]
    for version in (1, 2):
        trained(folders[0], folders[version], seed=version)
    settings = {
        "PYTHONPATH": os.pathsep.join([str(libraries), os.environ.get("PYTHONPATH", "")]),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "no_proxy": "127.0.0.1",
    }
    with Server(folders[0], device="cpu", http_port=0, allowed_path=tmp_path) as server:
        addresses = server.http_url.removeprefix("http://"), server.address
        command = sys.executable, "-m", "tests.interop.areal_trainer", *addresses, tmp_path
        run(*command, cwd=ROOT, env=os.environ | settings)
    rollouts = json.loads((tmp_path / "rollouts.json").read_text())

    versions = [sorted(set(each["versions"]) - {-1}) for each in rollouts]
    assert versions == [[0], [0], [0, 1], [2], [2]]
    assert [sum(each["loss_mask"]) for each in rollouts] == [6, 6, 200, 6, 6]
    oracles = [Oracle(folder) for folder in folders]
    for rollout in rollouts:
        ids = rollout["input_ids"]
        places = [place for place, version in enumerate(rollout["versions"]) if version >= 0]
        rows = [oracles[rollout["versions"][place]].logprobs(ids)[place - 1] for place in places]
        assert [ids[place] for place in places] == [row.argmax() for row in rows]
        found = [rollout["logprobs"][place] for place in places]
        assert largest_error(found, [row.max() for row in rows]) < TOLERANCE
