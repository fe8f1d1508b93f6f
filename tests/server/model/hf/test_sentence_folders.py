"""Each setting of a sentence-transformers folder gives that library's vector, or is named."""

import json
import shutil

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoModel

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_scheduler import SchedulerClient, ServerError, TokenizerError
from tests.support import foreign
from tests.support.checkpoints import ABSENT, edit_json
from tests.support.oracle import largest_error
from tests.support.servers import serve

TEXTS = ["A Fine Day.", "What a DREADFUL film, and such a long one!"]
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING, DENSE, WORDS = "2_Pooling/config.json", "3_Dense/config.json", "tokenizer_config.json"
PROMPT = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
CALL = {"method": "forward", "method_output_name": "last_hidden_state"}
CHAT = {"modality_config": {"text": CALL, "message": CALL | {"format": "flat"}}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    from tokenizers import Tokenizer, processors

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "bert", vocab_size=263, max_position_embeddings=96, intermediate_size=16, **shape
    )
    base = foreign.save(AutoModel.from_config(config), tmp_path_factory.mktemp("bert"))
    words = Tokenizer.from_file(path := str(base / "tokenizer.json"))
    frame = [("<|im_start|>", 257), ("<|im_end|>", 258)]
    words.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>", special_tokens=frame
    )
    words.save(path)
    stages = [
        modules.Transformer(str(base)),
        modules.Normalize(module_input_name="token_embeddings"),
        modules.Pooling(16, "mean"),
        modules.Dense(16, 16),
        modules.Dropout(0.5),
        modules.Dense(16, 6, bias=False, use_residual=True),
        modules.Normalize(),
    ]
    folder = tmp_path_factory.mktemp("sentences")
    SentenceTransformer(modules=stages, device="cpu").save(str(folder), create_model_card=False)
    edit_json(folder / TRANSFORMER, {"modality_config": {"text": CALL}})
    return folder


@pytest.fixture
def edited(saved, tmp_path):
    def edit(edits):
        folder = shutil.copytree(saved, tmp_path / "model")
        for name, values in edits.items():
            edit_json(folder / name, values)
        return folder

    return edit


def theirs(folder):
    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS)


def ours(folder, **flags):
    with serve(folder, **flags) as server, SchedulerClient(server.address) as client:
        return client.embed(TEXTS)


@pytest.fixture(scope="module")
def plain(saved):
    return theirs(saved)


@pytest.mark.slow
@pytest.mark.parametrize(
    "edits",
    [
        {DENSE: {"use_residual": True}},
        {DENSE: {"module_output_name": "aside"}},
        {DENSE: {"activation_function": "torch.nn.SiLU"}},
        {MODEL: {"truncate_dim": 4}},
        {MODEL: PROMPT},
        {TRANSFORMER: {"do_lower_case": True}},
        {TRANSFORMER: {"max_seq_length": 20}},
        {WORDS: {"model_max_length": 20, "truncation_side": "left"}},
        {TRANSFORMER: CHAT, MODEL: PROMPT},
    ],
    ids=lambda edits: "-".join(key for values in edits.values() for key in values),
)
def test_a_setting_is_honoured(edited, plain, edits):
    expected = theirs(folder := edited(edits))
    assert expected.shape != plain.shape or abs(expected - plain).max() > 1e-3
    assert largest_error(ours(folder), expected) < 1e-5


def test_settings_that_change_nothing(edited, plain, caplog):
    pooling = {"pooling_mode": ABSENT, "include_prompt": False, "novel": 1}
    folder = edited({POOLING: pooling, TRANSFORMER: {"max_seq_length": 20}})
    for path in folder.rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert largest_error(ours(folder, context_length=96), plain) < 1e-5
    assert "not applied: ['novel']" in caplog.text


def test_what_cannot_be_followed_is_refused_by_the_client_and_logged(edited, caplog):
    options = {"processing_kwargs": {"text": {"add_special_tokens": False}}, "max_seq_length": 20}
    with (
        serve(edited({TRANSFORMER: CHAT | options, MODEL: PROMPT})) as server,
        SchedulerClient(server.address) as client,
    ):
        with pytest.raises(TokenizerError, match="add_special_tokens"):
            client.embed("a")
        assert len(client.embed([1] * 20)) == 6
        with pytest.raises(ServerError, match="the limit is 20"):
            client.embed([1] * 21)
    assert "default_prompt_name, a chat template in modality_config, add_special" in caplog.text


def refusal(folder):
    config = ServerConfig(model_path=str(folder), device="cpu")
    with pytest.raises(StartupError) as failure:
        Assembler(config).build(config)
    return str(failure.value).replace(str(folder), "")


@pytest.mark.parametrize(
    ("edits", "key"),
    [
        ({POOLING: {"include_prompt": False}, MODEL: PROMPT}, "include_prompt"),
        ({DENSE: {"bias": False}}, "bias"),
        ({DENSE: {"activation_function": "own.ReLU"}}, "activation_function"),
        ({DENSE: {"module_input_name": "absent"}}, "absent"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "model_type"),
        ({MODEL: {"truncate_dim": "4"}}, "truncate_dim"),
        ({MODEL: {"default_prompt_name": "absent"}}, "default_prompt_name"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({TRANSFORMER: {"config_args": {"is_decoder": True}}}, "config_args"),
        ({TRANSFORMER: {"max_seq_length": "20"}}, "max_seq_length"),
        ({TRANSFORMER: {"modality_config": {"text": {"method": "other"}}}}, "method"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_is_refused(edited, edits, key):
    assert key in refusal(edited(edits))


@pytest.mark.parametrize(
    ("edit", "reason"), [({"type": "own.Transformer"}, "own code"), ({"path": "0_Bert"}, "path")]
)
def test_another_transformer_is_refused(edited, edit, reason):
    listing = edited({}) / "modules.json"
    first, *rest = json.loads(listing.read_bytes())
    listing.write_text(json.dumps([first | edit, *rest]))
    assert reason in refusal(listing.parent)
