"""The corpora that n-gram speculation drafts from."""

import json
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ...backend import InputError
from ...cancellation import stop_if_cancelled
from ...config import StartupError
from ...engine.corpus import SEPARATOR, Corpus
from .. import checks, executors, limits
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind, backend_errors, invalid, quote
from ..generation.prompts import need_tokenizer
from .paths import confine

_PATH_FLAG = "--speculative-ngram-external-corpus-path"


class Corpora:
    """Keeps the corpora by id, and gives the engine each new set of them.

    It belongs to the event loop. One corpus is loaded at a time, on a thread, so that all of them
    together stay within the limit on tokens.
    """

    def __init__(self, engine: EngineClient, deployment: Deployment) -> None:
        self._engine, self._deployment = engine, deployment
        self._loaded: dict[str, Corpus] = {}
        self._from_flag: dict[str, Corpus] = {}
        self._is_loading = False

    async def start(self) -> None:
        """Load the file that the operator named. It needs no --allowed-path."""
        if path := self._deployment.config.speculative_ngram_external_corpus_path:
            try:
                await self._add(path, _PATH_FLAG, partial(_read, path))
            except CallError as error:
                raise StartupError(error.message) from None
            self._from_flag = self._loaded

    async def add(
        self, corpus_id: str, *, file_path: str | None, documents: Sequence[str] | None
    ) -> tuple[str, int]:
        """Return the id, which is made up if it is empty, and the count of tokens."""
        self._check_is_on()
        corpus_id = checks.name("corpus_id", corpus_id or uuid.uuid4().hex)
        if (file_path is None) == (documents is None):
            raise invalid("file_path, documents", "exactly one of them must be set")
        if file_path is None:
            return corpus_id, await self._add(corpus_id, "documents", lambda: documents or ())
        checks.count("file_path", len(file_path), limits.PATH_CHARS, "characters")
        allowed = self._deployment.allowed_paths
        count = await self._add(corpus_id, "file_path", lambda: _read(confine(file_path, allowed)))
        return corpus_id, count

    def remove(self, corpus_id: str) -> None:
        """As in SGLang, an unknown id is no error."""
        self._check_is_on()
        if not corpus_id:
            raise invalid("corpus_id", "is required")
        self._publish({name: each for name, each in self._loaded.items() if name != corpus_id})

    def token_counts(self) -> dict[str, int]:
        self._check_is_on()
        return {name: len(corpus) for name, corpus in self._loaded.items()}

    def reset(self) -> None:
        self._publish(self._from_flag)

    async def _add(self, corpus_id: str, field: str, read: Callable[[], Iterable[str]]) -> int:
        need_tokenizer(field, self._deployment)
        if self._is_loading:
            raise CallError(ErrorKind.WRONG_STATE, "another corpus is still being loaded")
        if corpus_id in self._loaded:
            raise CallError(ErrorKind.ALREADY_EXISTS, f"corpus_id: {quote(corpus_id)} exists")
        checks.count("corpus_id", len(self._loaded) + 1, limits.CORPORA, "corpora with this one")
        build = partial(self._build, read, self._room())
        self._is_loading = True
        try:
            with backend_errors(field):
                work = partial(executors.run, self._deployment.executors.corpora, build)
                corpus = await self._engine.unless_stopping(work)
        finally:
            self._is_loading = False
        if len(corpus) > self._room():  # A reset has brought the operator's corpus back.
            raise invalid(field, "the corpus no longer fits beside the others")
        self._publish({**self._loaded, corpus_id: corpus})
        return len(corpus)

    def _build(self, read: Callable[[], Iterable[str]], room: int) -> Corpus:
        """This runs on a thread."""
        deployment, tokens = self._deployment, array("I")
        assert deployment.encode_text is not None
        for number, text in enumerate(read(), 1):
            stop_if_cancelled()
            if len(text) > limits.TEXT_CHARS:
                raise InputError(f"document {number} has over {limits.TEXT_CHARS} characters")
            try:
                text.encode()
            except UnicodeError:
                raise InputError(f"document {number} is not valid Unicode") from None
            if not (ids := text and deployment.encode_text(text, add_special_tokens=False)):
                continue
            if max(ids) >= deployment.metadata.vocab_size:
                raise InputError(f"document {number} has a token that the model lacks")
            tokens.extend([SEPARATOR] if tokens else [])
            tokens.extend(ids)
            if len(tokens) > room:
                flag = "--speculative-ngram-external-corpus-max-tokens"
                raise InputError(f"document {number} passes the {room} tokens that {flag} leaves")
        if not tokens:
            raise InputError("there is no text")
        config = deployment.config
        budget = config.speculative_ngram_external_sam_budget
        return Corpus(tokens, budget or config.speculative_num_draft_tokens)

    def _room(self) -> int:
        most = self._deployment.config.speculative_ngram_external_corpus_max_tokens
        return most - sum(map(len, self._loaded.values()))

    def _publish(self, loaded: dict[str, Corpus]) -> None:
        self._loaded, corpora = loaded, tuple(loaded.values())
        self._engine.core.post(lambda scheduler: scheduler.set_corpora(corpora))

    def _check_is_on(self) -> None:
        if self._deployment.config.speculative_algorithm is None:
            raise CallError(ErrorKind.WRONG_STATE, "corpora need --speculative-algorithm NGRAM")


def _read(name: str | Path) -> Iterator[str]:
    """Yield the documents of a file that has one JSON string on each line."""
    path = Path(name)
    try:
        if not path.is_file():  # Opening a pipe would hang.
            raise InputError(f"{quote(str(name))} is not a file")
        if path.stat().st_size > limits.CORPUS_FILE_BYTES:
            raise InputError(f"the file has over {limits.CORPUS_FILE_BYTES} bytes")
        with path.open("rb") as file:
            lines = iter(partial(file.readline, limits.FIELD_BYTES + 1), b"")
            for number, line in enumerate(lines, 1):
                yield _document(number, line)
    except OSError as error:
        raise InputError(f"{quote(str(name))} cannot be read: {error.strerror}") from None


def _document(number: int, line: bytes) -> str:
    """A blank line is an empty document, so that documents have the numbers of their lines."""
    if len(line) > limits.FIELD_BYTES:
        raise InputError(f"line {number} has over {limits.FIELD_BYTES} bytes")
    if not (line := line.strip()):
        return ""
    try:
        if line.startswith(b'"'):
            return str(json.loads(line))
    except ValueError:
        pass
    raise InputError(f"line {number} is not a JSON string")
