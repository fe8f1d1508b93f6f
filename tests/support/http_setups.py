"""The ways in which SGLang's HTTP server is started for its recordings, and the cases of each."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support import http_cases_control as control
from tests.support import http_cases_generate as generate
from tests.support import http_cases_openai as openai
from tests.support.http_recording import Caller
from tests.support.hub import MINILM, RERANKER, SMOLLM
from tests.support.recorded_engines import ENGINES, FOLDER

ENGINE = "sglang-1.0.1-http"
_ENCODER = "--is-embedding", "--context-length=256", "--disable-radix-cache", "--skip-server-warmup"


@dataclass(frozen=True)
class Setup:
    name: str
    model: str
    cases: tuple[Callable[[Caller], None], ...]
    flags: tuple[str, ...]  # These are for the engine.
    settings: dict = field(default_factory=dict)  # These fields of ServerConfig do the same.

    @property
    def path(self):
        return FOLDER / ENGINE / f"{self.name}.jsonl"

    @property
    def engine_flags(self):
        return "--served-model-name=served", *self.flags

    @property
    def server_settings(self):
        alike = {"served_model_name": "served", "dtype": "float32"}
        return ENGINES["sglang-1.0.1"].settings | alike | self.settings

    def prepare(self, model_folder, scratch):
        """Writes the folders that the cases name, and returns them by those names."""
        places = {name: scratch / name for name in ("scratch", "profiles", "trained", "adapter")}
        for folder in places.values():
            folder.mkdir()
        if control.from_disk in self.cases:
            _write_trained(model_folder, places["trained"])
        if control.adapters in self.cases:
            _write_adapter(model_folder, places["adapter"])
        if self.model == MINILM:
            model_folder = _pooling_the_first_token(model_folder, scratch / "model")
        return {f"<{name}>": str(path) for name, path in (places | {"model": model_folder}).items()}

    def play(self, url, key, places, cases=None):
        """Returns the exchanges of the cases. The server must have no other callers meanwhile."""
        caller = Caller(url, key, dict(places))
        for case in cases or self.cases:
            caller.case = case_name(case)
            generate.flush(caller)
            case(caller)
        return caller.exchanges


def case_name(case):
    return case.__name__.replace("_", "-")


def _write_trained(model_folder, target):
    from safetensors.torch import load_file, save_file

    weights = load_file(model_folder / "model.safetensors")
    weights[control.NORM] /= 2
    save_file(weights, target / "model.safetensors")
    shutil.copyfile(model_folder / "config.json", target / "config.json")


def _write_adapter(model_folder, target):
    from tests.support.foreign import write_adapter

    write_adapter(model_folder, target, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])


def _pooling_the_first_token(model_folder, target):
    """SGLang takes the first token of any BERT, and we do as the model asks. This one asks so."""
    from tests.support.checkpoints import edit_json

    shutil.copytree(model_folder, target)
    modes = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    edit_json(target / "1_Pooling" / "config.json", modes)
    return target


_ENCODER_SETTINGS = {"context_length": 256, "is_embedding": True, "disable_radix_cache": True}
SETUPS = {
    each.name: each
    for each in (
        Setup(
            "generator",
            SMOLLM,
            (
                *(control.information, control.keys, generate.prompts, generate.cache),
                *(generate.endings, generate.sampling, generate.logprobs, generate.streams),
                *(generate.errors, generate.sessions, openai.chat, openai.tools, openai.reasoning),
                *(openai.completions, openai.score, openai.tokens, openai.parsers, control.aborts),
                *(control.pauses, control.versions, control.weights, control.by_group),
                *(control.adapters, control.corpora, control.disk_cache, control.profiles),
                control.from_disk,  # It comes last, since it changes the name that SGLang serves.
            ),
            (
                *("--tool-call-parser=hermes", "--reasoning-parser=qwen3", "--enable-cache-report"),
                *("--enable-return-hidden-states", "--enable-lora", "--lora-backend=torch_native"),
                *("--max-lora-rank=4", "--lora-target-modules", "qkv_proj", "o_proj"),
            ),
            {
                "tool_call_parser": "hermes",
                "reasoning_parser": "qwen3",
                "enable_cache_report": True,
            },
        ),
        Setup(
            "embedder",
            MINILM,
            (control.description, generate.pooling, openai.embeddings),
            _ENCODER,
            _ENCODER_SETTINGS,
        ),
        Setup(
            "reranker",
            RERANKER,
            (openai.rerank, control.metered),
            (*_ENCODER, "--enable-metrics"),
            _ENCODER_SETTINGS | {"enable_metrics": True, "metrics_port": 0},
        ),
    )
}
