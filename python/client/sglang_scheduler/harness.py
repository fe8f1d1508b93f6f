"""A worker as a model of lm-evaluation-harness. Importing this registers "sglang-scheduler".

`python -m sglang_scheduler.harness` is the harness's own command, with that model registered.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sglang_scheduler import (
    Completion,
    GenerateResult,
    SchedulerClient,
    SchedulerError,
    Tls,
    UnsupportedError,
)

try:
    import lm_eval.models  # noqa: F401  It lists its own models only while none is registered.
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
    from tqdm import tqdm
except ModuleNotFoundError as error:
    _ADVICE = f"{error}. Run: pip install 'lm-eval>=0.4.13'"
    if __name__ == "__main__":
        raise SystemExit(_ADVICE) from None
    raise ModuleNotFoundError(_ADVICE, name=error.name) from error

# The harness's length leaves out the last token scored, and SGLang refuses a prompt at its limit.
_LENGTH_MARGIN = 2
_END_MARK = "END_OF_PREFILL "
_SAMPLE_CHAT = [{"role": role, "content": f"<{role}>"} for role in ("user", "assistant", "user")]

_Pair = tuple[tuple[str, str] | None, list[int], list[int]]


class SchedulerLM(TemplateLM):
    """Lets the harness evaluate a worker. It tokenizes, truncates and stops as `hf` models do.

    `concurrency` takes the place of `batch_size`. That and `device` are the server's to choose,
    and are accepted only because the harness passes them to every model. Likewise
    `trust_remote_code` comes with a flag for datasets, and permits code that is never run here.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:30000",
        *,
        concurrency: int = 32,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        lora_id: str | None = None,
        protocol: str | None = None,
        tokenizer: str | None = None,
        tls: bool | Tls = False,
        api_key: str | None = None,
        metadata: dict[str, str] | None = None,
        timeout_s: float | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        pretrained: str | None = None,
        trust_remote_code: bool | None = False,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking=True needs think_end_token, to find the answer")
        self._variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        self._thinks = bool(enable_thinking)
        self.client = SchedulerClient(
            target,
            protocol=protocol,
            tokenizer=tokenizer,
            tls=tls,
            api_key=api_key,
            metadata=metadata,
        )
        if pretrained is not None:
            self._check_model(str(pretrained))
        self._tokenizer = self.client.tokenizer()
        self._think_end = self._read_think_end(think_end_token)
        # With both given, there is no need for GetModelInfo, which the oldest protocol lacks.
        if max_length and tokenizer:
            self._tokenizer_path, self.max_length = tokenizer, max_length
        else:
            info = self.client.model_info()
            self._tokenizer_path = info.tokenizer_path
            self.max_length = max_length or info.max_req_input_len - _LENGTH_MARGIN
        self.max_gen_toks = max_gen_toks
        self._concurrency, self._add_bos_token = concurrency, add_bos_token
        self._call: dict[str, Any] = {"lora_id": lora_id, "timeout_s": timeout_s}

    def _check_model(self, name: str) -> None:
        """The harness files its results under `pretrained`, so it must be what the server runs."""
        try:
            info = self.client.model_info()
        except UnsupportedError as error:
            raise UnsupportedError(f"pretrained cannot be checked: {error}") from error
        served = filter(None, (info.model_path, info.served_model_name))
        if os.path.realpath(name) not in map(os.path.realpath, served):
            raise ValueError(
                f"pretrained is {name!r}, but the server runs {info.model_path!r}. "
                "Name that, or leave pretrained out"
            )

    def _read_think_end(self, given: str | int | None) -> str | int | None:
        """A special token is not in the decoded text, so it is looked for by its id."""
        if not isinstance(given, str):
            return given
        specials = {self._tokenizer.token_text(i): i for i in self._tokenizer.special_token_ids}
        return int(given) if given.isdecimal() else specials.get(given, given)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Any:
        """The harness logs and saves --model_args, so the key may come from $SGLANG_API_KEY."""
        key = {"api_key": os.environ.get("SGLANG_API_KEY") or None}
        return super().create_from_arg_obj(key | arg_dict, additional_config)

    @property
    def eot_token_id(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise SchedulerError("the harness needs an EOS token, and the tokenizer names none")
        return self._tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self._tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:  # A rendered chat may open with BOS already.
            has_bos = string.startswith(self._tokenizer.token_text(self.prefix_token_id))
            add_special_tokens = not has_bos and self._add_bos_token is not False
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> Any:
        if self._thinks:
            raise ValueError("enable_thinking=True works only with tasks that generate")
        return super().loglikelihood(requests, disable_tqdm=disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: Sequence[_Pair], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        answers = []
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            scores = tqdm(
                pool.map(self._score, requests), "Scoring", len(requests), disable=disable_tqdm
            )
            for answer, (key, *_ids) in zip(scores, requests, strict=True):
                answers.append(answer)
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, answer)
        finally:
            pool.shutdown(cancel_futures=True)
        return answers

    def _score(self, request: _Pair) -> tuple[float, bool]:
        _, context, continuation = request
        room = self.max_length + 1 - len(continuation)
        if room < 1:
            raise ValueError(
                f"a continuation has {len(continuation)} tokens, "
                f"but max_length is {self.max_length}"
            )
        score = self.client.score(context[-room:], continuation, **self._call)
        return score.logprob, score.is_greedy

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners: list[int] = []
        windows: list[_Pair] = []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                context, continuation = make_disjoint_window(window)
                owners.append(index)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        scores = self._loglikelihood_tokens(windows, disable_tqdm)
        for index, (logprob, _) in zip(owners, scores, strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        items = [self._item(*request.args) for request in requests]
        outcomes = self.client.generate_many(
            items, concurrency=self._concurrency, progress=not disable_tqdm, **self._call
        )
        texts: list[str] = []
        errors: list[Exception] = []
        for request, item, outcome in zip(requests, items, outcomes, strict=True):
            if not isinstance(outcome, GenerateResult):
                errors.append(outcome)
            elif outcome.completions[0].finish_reason == "abort":
                errors.append(SchedulerError("the server aborted a request"))
            else:
                texts.append(self._answer(outcome.completions[0], item["stop"]))
                self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        if errors:  # Raising only now lets the harness's cache keep the other answers.
            raise errors[0]
        return texts

    def _answer(self, completion: Completion, stops: list[str]) -> str:
        """Return a sample's text without its thinking."""
        end, ids = self._think_end, completion.token_ids
        if end is None:
            return completion.text or ""
        if isinstance(completion.matched_stop, int) and completion.matched_stop != end:
            ids = ids[:-1]
        if isinstance(end, int) and end in ids:
            ids = ids[len(ids) - ids[::-1].index(end) :]
        text, marker = self._tokenizer.decode(ids), end if isinstance(end, str) else None
        answer: str = postprocess_generated_text(text if marker else text.lstrip(), stops, marker)
        return answer

    def _item(self, context: str, settings: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(settings, self.max_gen_toks))
        count, stops = options.pop("max_gen_toks"), options.pop("until")
        options.setdefault("temperature", 1.0 if options["do_sample"] else 0.0)
        del options["do_sample"]
        if options.pop("num_beams", 1) != 1:
            raise ValueError("num_beams must be 1, since the server has no beam search")
        if count >= self.max_length:
            raise ValueError(f"max_gen_toks is {count}, but max_length is {self.max_length}")
        ids = self.tok_encode(context) or [self.prefix_token_id]
        return options | {
            "prompt": ids[count - self.max_length :],
            "max_new_tokens": count,
            "stop": [stop for stop in stops if stop],
            "stop_token_ids": [self.eot_token_id, *options.get("stop_token_ids", ())],
            "decode": True,
        }

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if add_generation_prompt:
            return self._tokenizer.render_chat(chat_history, variables=self._variables)
        # The model is to continue the last message, so whatever closes that is cut off.
        *earlier, last = chat_history
        marked = [*earlier, last | {"content": last["content"] + _END_MARK}]
        variables = self._variables | {"add_generation_prompt": False}
        text = self._tokenizer.render_chat(marked, variables=variables)
        before, mark, after = text.rpartition(_END_MARK.strip())
        if not mark:
            raise ValueError("the chat template leaves out the last message")
        return before if after.startswith(" ") else before.rstrip()  # The template trims so.

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return a rendered sample, by which the harness's results tell templates apart."""
        if isinstance(chat_template, str):
            raise ValueError(f"only the default chat template is offered, not {chat_template!r}")
        return self.apply_chat_template(_SAMPLE_CHAT) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness names its cache of rendered prompts after this."""
        sample = self.apply_chat_template(_SAMPLE_CHAT)
        return hashlib.sha256(f"{self._tokenizer_path}\n{sample}".encode()).hexdigest()[:16]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    import sglang_scheduler.harness  # noqa: F401  This registers the model's lasting name.

    cli_evaluate()
else:
    register_model("sglang-scheduler")(SchedulerLM)
