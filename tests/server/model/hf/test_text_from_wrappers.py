"""An image-text model serves text even where its images cannot be served."""

import json

import grpc
import pytest

from sglang_scheduler import SchedulerClient
from tests.support import zoo
from tests.support.answers import ask_together
from tests.support.pictures import picture, png
from tests.support.servers import serve
from tests.support.zoo_checks import Reference, text_prompts
from tests.support.zoo_gemma import Seer

pytestmark = pytest.mark.thorough

_TOWER = zoo.FAMILIES["gemma3"]["vision_config"]
_PARTS = {"text_config": zoo.HEADS, "vision_config": _TOWER}


@pytest.mark.parametrize(
    ("kind", "processor", "reason"),
    [
        ("mistral3", None, "the images of model_type 'mistral3' are not supported"),
        ("llama4", None, "processor"),
        ("llava", "{", "processor"),
    ],
)
def test_text_is_served_and_an_image_is_refused_with_the_reason(tmp_path, kind, processor, reason):
    folder = zoo.write(zoo.build(kind, **{} if kind in zoo.FAMILIES else _PARTS), tmp_path)
    if processor:
        (folder / "preprocessor_config.json").write_text(processor)
    (prompt,) = text_prompts(20)
    with serve(folder) as server, SchedulerClient(server.address) as client:
        Reference(folder).check(prompt, *ask_together(server, [prompt.request()]))
        assert not client.model_info().supports_vision
        with pytest.raises(grpc.RpcError, match=f"mm_inputs.*only text is served: .*{reason}"):
            ask_together(server, [prompt.request(mm_inputs={"image_data": [png(picture(0))]})])


def test_an_image_token_outside_the_vocabulary_leaves_only_text(tmp_path):
    folder = Seer("gemma3", tmp_path).folder
    config = json.loads((folder / "config.json").read_text())
    config["image_token_index"] = config["text_config"]["vocab_size"]
    (folder / "config.json").write_text(json.dumps(config))
    with serve(folder) as server, SchedulerClient(server.address) as client:
        assert not client.model_info().supports_vision
        assert "is outside the vocabulary" in server.deployment.capabilities.why_no_images
