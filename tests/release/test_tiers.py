"""A test outside the interop and slow tiers cannot get a model from the hub, cached or not."""

import subprocess
import sys

import pytest
from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from tests.support.hub import GPT2


def test_the_quick_tier_has_no_hub():
    with pytest.raises(LocalEntryNotFoundError):
        hf_hub_download(GPT2, "tokenizer.json")
    with pytest.raises(OfflineModeIsEnabled):
        HfApi().model_info(GPT2)


def test_nor_have_the_programs_that_it_starts():
    code = f"import huggingface_hub as hub; hub.hf_hub_download({GPT2!r}, 'tokenizer.json')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "LocalEntryNotFoundError" in done.stderr
