"""The test that tests/engines runs on real engines, with our own server in their place."""

import pytest

from tests.support.record_and_replay import check_replay_equals_worker
from tests.support.servers import serve

SLOW = ("sglang", "sglang-0.5.6", "sglang-smg", "vllm", "vllm-native")


@pytest.mark.parametrize(
    "protocol", ["sglang-api-v1", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_a_replay_gives_both_clients_what_the_server_gave(protocol, tmp_path, go_program):
    with serve("sim", protocol=protocol) as server:
        tokenizer = server.deployment.tokenizer_path
        check_replay_equals_worker(server.address, tmp_path, go_program, tokenizer=tokenizer)
