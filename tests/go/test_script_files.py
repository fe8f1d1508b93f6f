"""The real server reads script files as the Go fake does, whose own test has the same cases."""

import json
import re

import pytest
from google.protobuf.json_format import ParseDict

from sglang_ref_server.config import StartupError
from sglang_ref_server.worker.limits import SCRIPT_BYTES
from sglang_ref_server.worker.scripting.file import read_script
from sglang_ref_server.worker.scripting.patterns import Pattern
from sglang_scheduler._wire.admin import _rule, pb
from tests.support.paths import GO

CASES = json.loads((GO / "internal/fakeworker/testdata/script_files.json").read_bytes())


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_the_same_rules_or_fails_on_the_same_line(case, tmp_path):
    path, rules = tmp_path / "rules.json", []
    path.write_bytes(case["file"].encode())

    def add(rule):
        Pattern(rule.prompt_regex or "")  # The server checks this as it adds the rule.
        rules.append(rule)

    if "script" in case:
        read_script(str(path), SCRIPT_BYTES, add)
        expected = ParseDict(case["script"], pb.SetScriptRequest())
        assert list(map(_rule, rules)) == list(expected.rules)
    else:
        with pytest.raises(
            StartupError, match=f"line {case['line']}: .*{re.escape(case['names'])}"
        ):
            read_script(str(path), SCRIPT_BYTES, add)
