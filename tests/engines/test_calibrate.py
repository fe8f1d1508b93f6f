"""`calibrate` measures a real engine, and sim plays the profile."""

import json

from click.testing import CliRunner

from sglang_ref_server.testing import Server
from sglang_scheduler.cli import main


def test_a_profile_has_the_engines_limits_and_plays(engine, tmp_path):
    path = tmp_path / "profile.json"
    flags = "--target", engine.address, "--output", str(path), "--seconds=1", "--context-length=128"
    result = CliRunner().invoke(main, ["calibrate", *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "the first token" in result.output and "a step that decodes 8" in result.output
    profile = json.loads(path.read_text())
    if engine.name.startswith("sglang") and engine.name != "sglang-0.5.3":  # That tells nothing.
        assert profile["max_total_tokens"] == 16384  # The launcher sets this.
    with Server(sim_profile=path) as sim:
        result = sim.client().generate([1], max_new_tokens=3, ignore_eos=True)
        assert result.usage.completion_tokens == 3
