"""What a client must learn from a server before it generates, and the call that it then makes."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

from grpc import StatusCode

from sglang_scheduler import _checks
from sglang_scheduler._calls import served_model, traits
from sglang_scheduler._calls.detect import detect
from sglang_scheduler._calls.generate_call import GenerateCall, rpcs_after, rpcs_for
from sglang_scheduler._calls.served_model import ServedModel
from sglang_scheduler._calls.servers_tokenizer import servers_tokenizer
from sglang_scheduler._calls.steps import Once, Routine
from sglang_scheduler._input.request import Request
from sglang_scheduler._output.client_stops import ClientStops
from sglang_scheduler._wire import dialects, status
from sglang_scheduler._wire.codec import Codec, ServerTraits
from sglang_scheduler._wire.registry import codec_for
from sglang_scheduler._wire.rpc import Query
from sglang_scheduler.errors import ServerError, TokenizerError, UnsupportedError
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._chat import Chat
from sglang_scheduler.text._escaping import MARK as ESCAPE_MARK
from sglang_scheduler.text._forcing.constraint import Thinking
from sglang_scheduler.types import Prompt

_T = TypeVar("_T")
TokenizerSource: TypeAlias = Tokenizer | str | os.PathLike[str] | None


class ServerProfile:
    """Remembers one server's protocol, tokenizer, model and traits, and prepares calls with them.

    All the threads or tasks of a client share it. Each fact is learnt when a call first needs it,
    and only inside a `Once` step, so concurrent calls do not all ask the server.
    """

    def __init__(
        self, tokenizer: TokenizerSource, protocol: str | None, vocab_size: int | None = None
    ) -> None:
        if not isinstance(tokenizer, Tokenizer | str | os.PathLike | None):
            raise TypeError(
                "tokenizer must be a folder, a file, a hub name or a "
                f"sglang_scheduler.text.Tokenizer, got {type(tokenizer).__name__}"
            )
        self._codec = None if protocol is None else codec_for(dialects.named(protocol))
        self._stated_protocol = protocol
        self._outage: ServerError | None = None
        self._source = tokenizer
        self._tokenizer: Tokenizer | None = None
        self._can_encode = self._has_no_tokenizer = False
        self._traits: ServerTraits | None = None
        if vocab_size is not None:
            vocab_size = _checks.integer(1)("vocab_size", vocab_size)
        self._stated_model = ServedModel(vocab_size)
        self._model: ServedModel | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """A copy learns everything afresh."""
        return ServerProfile, (self._source, self._stated_protocol, self._stated_model.vocab_size)

    def codec(self) -> Routine[Codec]:
        return self._codec or (yield Once(self._detect(self._outage)))

    def protocol(self) -> Routine[str]:
        return (yield from self.codec()).dialect.name

    def ask(self, make: Callable[[Codec], Query[_T]]) -> Routine[_T]:
        answer: _T = yield make((yield from self.codec()))
        return answer

    def prepare(self, request: Request) -> Routine[GenerateCall]:
        """Check a request against the server, and turn it into a call."""
        codec = yield from self.codec()
        request = yield from self._fitted(codec, request)
        request, prompt = yield from self._prompt(codec, request)
        if request.reading and request.require_reasoning:  # The chat template may have added it.
            request = yield from self._fitted(codec, request)
        _check_length(request, prompt)
        model = yield from self.check_model(
            codec, lambda model: model.check_generation(codec.dialect, request, prompt)
        )
        sent, needs_client_stops = request, self._needs_client_stops(codec, request)
        if needs_client_stops:
            # The server sends these, and keeps a turn, only at its own end.
            other = next(filter(request.uses, ("hidden_states", "routed_experts")), None)
            if other := "a session" if request.turn else other:
                raise UnsupportedError(
                    f"this server (protocol {codec.dialect.name}) cannot match stop strings, "
                    f"so stop cannot be combined with {other}"
                )
            sent = dataclasses.replace(request, stop=(), stream=True, decode=True)
        if codec.dialect.overruns_constraint and sent.ignore_eos and sent.is_constrained:
            # A constraint allows EOS only at its end, so the two then mean the same.
            sent = dataclasses.replace(sent, ignore_eos=False, stop_token_ids=())
        if sent.n > 1 and not codec.dialect.streams_several_samples:
            sent = dataclasses.replace(sent, stream=False)
        tokenizer: Tokenizer | None = None
        if sent.decode and not codec.sends_text(sent):
            tokenizer = self._tokenizer or (yield Once(self.tokenizer()))
            tokenizer.decoder()  # If it cannot decode, fail before the server does any work.
        ids = () if isinstance(prompt, str) else prompt
        client_stops = (
            ClientStops(request, tokenizer, codec.dialect.name, ids) if needs_client_stops else None
        )
        if not request.decode:
            tokenizer = None
        speller = tokenizer
        if request.decode and request.logprobs and not (speller or codec.dialect.spells_tokens):
            speller = self._tokenizer or (yield Once(self._tokenizer_if_any()))
        parts = codec, sent, prompt, speller.token_text if speller else _no_text
        return GenerateCall(
            rpcs_for(*parts),
            partial(rpcs_after, *parts),
            request,
            ids,
            tokenizer,
            client_stops,
            codec.dialect,
            model.longest_prompt,
            codec.leftovers(sent),
        )

    def check_model(
        self, codec: Codec, check: Callable[[ServedModel], None]
    ) -> Routine[ServedModel]:
        """Check an input against the model. As with traits, a refusal rests on a fresh answer."""
        if not codec.dialect.client_checks_ids:
            check(self._stated_model)
            return self._stated_model
        if (known := self._model) is not None and known.is_settled:
            with contextlib.suppress(ServerError, UnsupportedError):
                check(known)
                return known
        model: ServedModel = yield Once(self._learn_model(codec, known))
        check(model)
        return model

    def encode(self, codec: Codec, prompt: Prompt, *, to_pool: bool = False) -> Routine[Prompt]:
        """Return a prompt in a form that the protocol takes, tokenizing only if it must."""
        if not isinstance(prompt, str):
            if not codec.dialect.takes_ids:
                raise codec.lacks("a prompt of token ids")
        elif not codec.dialect.takes_text:
            tokenizer = yield from self._shared_encoder()
            prompt = yield partial(
                tokenizer._encode_input if to_pool else tokenizer._encode_prompt, prompt
            )
        return prompt

    def _needs_client_stops(self, codec: Codec, request: Request) -> bool:
        matches_stops = self._traits is None or self._traits.matches_stops
        limit = codec.dialect.max_stops if matches_stops else 0
        return limit is not None and len(request.stop) > limit

    def _detect(self, earlier_outage: ServerError | None) -> Routine[Codec]:
        if self._codec is None:
            # Callers that waited for an attempt share its failure, or each would retry in turn.
            if (outage := self._outage) is not None and outage is not earlier_outage:
                raise ServerError(outage.code, outage.message)
            try:
                self._codec = codec_for((yield from detect()))
            except ServerError as error:
                if error.code is StatusCode.UNAVAILABLE:
                    self._outage = ServerError(error.code, error.message)
                raise
        return self._codec

    def _fitted(self, codec: Codec, request: Request) -> Routine[Request]:
        """Refuse what this server cannot honour, and give an adapter the server's id for it."""
        codec.check(request)
        if not traits.are_needed(codec, request):
            return request
        # The server is asked again before a refusal, as another may have taken its address. So it
        # is before each use of an adapter, whose id may change at a restart and then be fatal.
        known = self._traits
        if known is not None and not (request.lora_id and known.adapter_ids):
            with contextlib.suppress(UnsupportedError):
                return traits.fitted(codec, request, known)
        return traits.fitted(codec, request, (yield Once(self._learn_traits(codec, known))))

    def _prompt(self, codec: Codec, request: Request) -> Routine[tuple[Request, Prompt]]:
        """Return the prompt to send, and the request with what a chat's template adds to it."""
        if not isinstance(chat := request.prompt, Chat):
            if isinstance(chat, str) and (yield from self._would_misread(codec, chat)):
                ids = yield partial((yield from self._shared_encoder())._encode_prompt, chat)
                return dataclasses.replace(request, prompt=tuple(ids)), ids
            return request, (yield from self.encode(codec, chat))
        tokenizer = yield from self._shared_encoder()
        text = yield partial(chat.render, tokenizer)
        reading = yield partial(chat.reading, tokenizer, text)
        # The server need only know of an open thought if it is to delay a constraint.
        tell = request.require_reasoning or (reading.opens_thinking and request.is_constrained)
        if chat.tools and chat.tools.forced and (yield from self._takes_tag_formats(codec)):
            thinking = Thinking(
                is_delayed=request.require_reasoning,
                may_be_delayed=codec.dialect.may_delay_constraint,
            )
            tag, tell = yield partial(chat.forcing_tag, tokenizer, reading, thinking)
            if tag is not None:
                request = dataclasses.replace(request, json_schema=None, structural_tag=tag)
        request = dataclasses.replace(request, reading=reading, require_reasoning=tell)
        if not codec.dialect.takes_ids:
            return request, text
        # Ids are safer than text here: a server would add a second BOS to the template's own.
        return request, (yield partial(tokenizer.encode, text, add_special_tokens=False))

    def _takes_tag_formats(self, codec: Codec) -> Routine[bool]:
        if not (codec.dialect.takes_tag_formats and codec.dialect.is_unguarded):
            return codec.dialect.takes_tag_formats
        known: ServerTraits = self._traits or (yield Once(self._learn_traits(codec, None)))
        return known.takes_tag_formats

    def _would_misread(self, codec: Codec, text: str) -> Routine[bool]:
        """Return whether a protocol that takes text must get this one as ids all the same."""
        if not (codec.dialect.takes_text and codec.dialect.takes_ids):
            return False
        if ESCAPE_MARK in text or (self._traits and not self._traits.reads_text):
            return True
        # Every BOS in use begins so. Other prompts still need no tokenizer.
        if not text.startswith(("<", "[")):
            return False
        if not (self._tokenizer or (yield Once(self._tokenizer_if_any()))):
            return False
        repeats: bool = yield partial((yield from self._shared_encoder())._would_repeat_bos, text)
        return repeats

    def _learn_traits(self, codec: Codec, stale: ServerTraits | None) -> Routine[ServerTraits]:
        """Ask the server, unless another caller has done so while this one waited for its turn."""
        if self._traits is None or self._traits is stale:
            try:
                self._traits = codec.traits((yield codec.server_info()))
            except (ServerError, UnsupportedError) as error:
                if not status.means_no_such_rpc(error):
                    raise
                self._traits = ServerTraits()
        return self._traits

    def _learn_model(self, codec: Codec, stale: ServedModel | None) -> Routine[ServedModel]:
        if self._model is None or self._model is stale:
            self._model = yield from served_model.learn(codec, self._stated_model.vocab_size, stale)
        return self._model

    def _shared_encoder(self) -> Routine[Tokenizer]:
        """Return the encoder, and wait for a turn only while it is still to be built."""
        tokenizer = self._tokenizer if self._can_encode else (yield Once(self.encoder()))
        assert tokenizer is not None
        return tokenizer

    def encoder(self) -> Routine[Tokenizer]:
        """Return the tokenizer, ready to encode. Run this as a `Once` step."""
        tokenizer = yield from self.tokenizer()
        if not self._can_encode:
            yield partial(tokenizer.encode, "")  # Otherwise each thread would build an encoder.
            self._can_encode = True
        return tokenizer

    def tokenizer(self) -> Routine[Tokenizer]:
        """Return the tokenizer, loading it if need be. Run this as a `Once` step."""
        if self._tokenizer is None:
            if isinstance(self._source, Tokenizer):
                self._tokenizer = self._source
            elif self._source is not None:
                self._tokenizer = yield partial(Tokenizer.load, self._source)
            else:
                # `codec` would wait for the turn that this routine already has.
                codec = yield from self._detect(self._outage)
                self._tokenizer = yield from servers_tokenizer(codec)
        return self._tokenizer

    def _tokenizer_if_any(self) -> Routine[Tokenizer | None]:
        """The server's tokenizer is sought once, for a call that can do without it."""
        if not self._has_no_tokenizer:
            try:
                return (yield from self.tokenizer())
            except TokenizerError:
                if self._source is not None:
                    raise
                self._has_no_tokenizer = True
        return self._tokenizer


def _no_text(token_id: int) -> None:
    return None


def _check_length(request: Request, prompt: Prompt) -> None:
    if not prompt:
        if request.turn and request.turn.after:
            return  # The history is the whole prompt.
        raise ValueError("prompt must have at least one token")
    if isinstance(prompt, str):
        return  # Only the server will know how many tokens it has.
    if request.prompt_logprobs_from >= len(prompt) and not request.images:
        raise ValueError(f"prompt_logprobs_from must be below the prompt's length, {len(prompt)}")
    if (vectors := request.input_embeds) is not None:
        is_flattened = len(vectors) == 1 and len(vectors[0]) % len(prompt) == 0
        if len(vectors) != len(prompt) and not is_flattened:
            raise ValueError(f"input_embeds has {len(vectors)} vectors for {len(prompt)} tokens")
