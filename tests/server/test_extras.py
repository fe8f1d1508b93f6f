"""The advice for a missing extra needs no checkout, and asks no index for this package."""

import importlib.metadata
import shlex

import pytest
from packaging.requirements import Requirement

from sglang_ref_server.extras import install_command


def names(requirements):
    return {each.name for each in requirements}


def advised(extra):
    pip, install, *words = shlex.split(install_command(extra))
    assert (pip, install) == ("pip", "install")
    return [Requirement(word) for word in words]


def declared(*extras):
    found = map(Requirement, importlib.metadata.requires("sglang-scheduler"))
    return [each for each in found if any(f'"{extra}"' in str(each.marker) for extra in extras)]


@pytest.mark.parametrize(("extra", "parts"), [("sim", ["sim"]), ("server", ["sim", "server"])])
def test_the_command_names_each_requirement_of_the_extra_and_never_this_package(extra, parts):
    assert names(advised(extra)) == names(declared(*parts)) - {"sglang-scheduler"}
    assert ("torch" in names(advised(extra))) == (extra == "server")


def test_a_requirement_keeps_its_bound_and_its_platforms():
    (uvloop,) = [each for each in advised("sim") if each.name == "uvloop"]
    assert uvloop.specifier and str(uvloop.marker) == 'sys_platform != "win32"'


def test_source_that_is_not_installed_is_sent_to_its_checkout(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "requires", missing)
    assert install_command("sim").startswith('pip install "CHECKOUT[sim]", where')
