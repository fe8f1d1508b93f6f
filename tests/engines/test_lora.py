"""An adapter that SGLang loaded at its start gives peft's answers. vLLM's service has no LoRA."""

import peft
import pytest

from engines.processes import EngineError
from sglang_scheduler import SchedulerClient
from tests.engines.answers import PROMPT_IDS, answer
from tests.support.foreign import write_adapter
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
def adapter(smollm, tmp_path_factory):
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    return write_adapter(smollm, tmp_path_factory.mktemp("adapter"), target_modules=layers)


@pytest.mark.services("sglang-0.5.9")
def test_an_adapter_answers_as_in_peft(service, start_engine, adapter, smollm, oracle):
    flags = "--lora-backend=torch_native", f"--lora-paths=mine={adapter}"
    engine = start_engine(service, *flags)
    adapted = Oracle(smollm)
    adapted.model = peft.PeftModel.from_pretrained(adapted.model, adapter)

    with SchedulerClient(engine.address) as client:
        # SGLang knows an adapter only by an id that it made up, which the client looks up.
        options = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True, "top_logprobs": 2}
        with_it, without = (
            answer(client.generate(PROMPT_IDS, **options, **choice).completions[0])
            for choice in ({"lora_id": "mine"}, {})
        )
    adapted.check(with_it)
    oracle.check(without)
    assert with_it.logprobs != pytest.approx(without.logprobs, abs=0.01)


@pytest.mark.services("sglang-0.5.23")
def test_the_servicer_cannot_start_with_an_adapter(service, start_engine, adapter):
    """It freezes the engine's settings before the step that parses the adapters into them."""
    with pytest.raises(EngineError, match="check_lora_server_args: declared on the published"):
        start_engine(service, "--enable-lora", f"--lora-paths=mine={adapter}")
