"""The public surface is what the snapshot says, and only force takes a fact out of that."""

import pytest

from tests.release.api import snapshot


@pytest.mark.parametrize("name", snapshot.SURFACES)
def test_the_public_surface_is_as_recorded(name):
    before = snapshot.recorded(snapshot.FOLDER / f"{name}.txt")
    if complaint := snapshot.complaint(before, set(snapshot.SURFACES[name]())):
        pytest.fail(complaint, pytrace=False)


def test_retaking_adds_facts_and_drops_them_only_by_force(tmp_path):
    def retake(facts, *arguments):
        snapshot.main(arguments, tmp_path, {"some": lambda: facts})
        return (tmp_path / "some.txt").read_text()

    assert retake(["b"]) == "b\n"
    assert retake(["b", "a"]) == "a\nb\n"
    with pytest.raises(SystemExit, match=r"breaking change.*\n- a\n"):
        retake(["b", "c"])
    assert (tmp_path / "some.txt").read_text() == "a\nb\n"
    assert retake(["b", "c"], "--force") == "b\nc\n"
