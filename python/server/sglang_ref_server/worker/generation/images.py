"""From a request's images to its expanded prompt and their vectors, off the event loop."""

import contextlib
import itertools
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...backend import (
    Effort,
    EncodedTile,
    HeavyImageError,
    Ids,
    ImageEncoder,
    InputError,
    NoMemoryError,
    RawTensor,
)
from ...engine.conditioning import Insert
from ...engine.request import Request
from .. import checks, downloads, executors, limits
from ..deployment import Deployment
from ..errors import CallError, ErrorKind, backend_errors, invalid
from .params import ImageInput, Semantics, TensorInput
from .pending import Step
from .prompts import check_prompt

_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1, "int64": 8, "uint32": 4}
_MOST_DIMENSIONS = 8
_ON_THREADS: tuple[Effort, ...] = ("light", "medium")
_LIGHT_URL_CHARS = 1 << 20  # A longer data URL may be slow to unquote.


def image_step(
    given: ImageInput,
    prompt_field: str,
    prompt_length: int,
    semantics: Semantics,
    deployment: Deployment,
) -> Step:
    """Check at once what can be checked, and return the slow rest."""
    if (encoder := deployment.capabilities.images) is None:
        reason = deployment.capabilities.why_no_images
        problem = f"only text is served: {reason}" if reason else ""
        raise invalid(given.field, problem or "the loaded model has no image input")
    checks.count(given.field, len(given.files) + len(given.urls), limits.IMAGES)
    for data in given.files:
        checks.count(given.field, len(data), limits.IMAGE_BYTES, "bytes in one image")
    allow_remote = deployment.config.allow_remote_media
    for url in given.urls:
        downloads.check_image_url(given.field, url, allow_remote=allow_remote)
    pixel_values = given.pixel_values and _tensor(given.pixel_values)
    tensors = {name: _tensor(each) for name, each in given.tensors.items()}
    placeholders = _placeholders(given, prompt_length)

    async def step(request: Request) -> Request:
        longest = semantics.longest_prompt(deployment)
        encoding, prompt = _Encoding(given, encoder, deployment, longest), request.prompt
        usual = encoder.marker_id if pixel_values is None else encoder.token_id
        marker = usual if given.token_id is None else given.token_id
        with backend_errors(given.field):
            if pixel_values is None:
                prompt = await encoding.add_files(prompt, marker)
                places = [at for at, token in enumerate(prompt) if token == encoder.token_id]
            else:
                ranges = placeholders or [range(len(prompt))]
                places = [at for each in ranges for at in each if prompt[at] == marker]
                await encoding.add_tensors(pixel_values, tensors, len(places))
            inserts = await executors.run(
                deployment.executors.images["light"], partial(encoding.inserts, places)
            )
        prompt = check_prompt(prompt_field, prompt, semantics, deployment)
        conditioning = replace(request.conditioning, inserts=inserts)
        return replace(request, prompt=prompt, conditioning=conditioning)

    return step


@dataclass(slots=True)
class _Encoding:
    """Gathers the vectors of one request's images, on the event loop.

    It queues anew for each image and each tile, so requests take turns however many they have, and
    none keeps more than one file in memory.
    """

    given: ImageInput
    encoder: ImageEncoder
    deployment: Deployment
    longest_prompt: int
    tiles: list[EncodedTile] = field(default_factory=list)
    rows: int = 0

    async def add_files(self, prompt: Ids, marker: int) -> Ids:
        """Return the prompt with each image's tokens, where it has a marker or has them already."""
        count = len(self.given.files) + len(self.given.urls)
        markers, filled = prompt.count(marker), prompt.count(token_id := self.encoder.token_id)
        is_short = markers == count and (marker == token_id or not filled)
        if not is_short and (markers == count or filled >= count * self.encoder.least_tokens(None)):
            # Trainers send the ids that their own processor has expanded.
            self._check_runs(prompt, await self._expansions(count, 0))
            return prompt
        if markers != count:
            problem = f"the prompt has the image token {marker} {markers} times"
            raise invalid(self.given.field, f"there are {count} images, but {problem}")
        pieces, start = list[Ids](), 0
        for expansion in await self._expansions(count, len(prompt) - count):
            end = prompt.index(marker, start)
            pieces += (prompt[start:end], expansion)
            start = end + 1
        join = partial(self.encoder.join, [*pieces, prompt[start:]])
        return await executors.run(self.deployment.executors.images["light"], join)

    def _check_runs(self, prompt: Ids, expansions: Sequence[Ids]) -> None:
        """A run of image tokens may end only where one of an image's own runs does."""
        token_id = self.encoder.token_id
        found, own = _run_ends([prompt], token_id), _run_ends(expansions, token_id)
        if found[-1:] != own[-1:] or not set(found).issubset(own):
            sizes = f"there are {len(expansions)} images, which fill {self.rows} tokens"
            problem = f"the prompt has the image token {token_id} {prompt.count(token_id)} times"
            raise invalid(self.given.field, f"{sizes}, but {problem}, in runs that do not match")

    async def _expansions(self, count: int, text_tokens: int) -> list[Ids]:
        """Encode the files, and return the tokens that stand for each."""
        # These are the tokens that are left if each image takes its least.
        least = self.encoder.least_tokens(None)
        spare = self.longest_prompt - text_tokens - count * least
        reserved = []
        for index in range(count):
            self._check_room(spare)
            with self._blaming(f"image {index}"):
                pool = self.deployment.executors.images[self._first_effort(index)]
                reserved.append(await executors.run(pool, partial(self._least_tokens, index)))
            spare -= reserved[-1] - least
        self._check_room(spare)
        expansions = []
        for index, tokens in enumerate(reserved):
            with self._blaming(f"image {index}"):
                expansions.append(await self._add_file(index, spare + tokens))
            spare -= len(expansions[-1]) - tokens
        return expansions

    async def add_tensors(
        self, pixel_values: RawTensor, tensors: dict[str, RawTensor], places: int
    ) -> None:
        with self._blaming(""):
            split = partial(self.encoder.split, pixel_values, tensors, places)
            tiles = await executors.run(self.deployment.executors.images["light"], split)
        for number, tile in enumerate(tiles, 1):
            with self._blaming("an image"):
                await self._add_tiles([tile])
            if self.rows > places and number < len(tiles):
                raise self._misfit(places, " or more")

    def inserts(self, places: Sequence[int]) -> tuple[Insert, ...]:
        """Make an insert for each grid, or each run of neighbouring places. Hashing is slow."""
        if self.rows != len(places):
            raise self._misfit(len(places))
        if not all(tile.grid for tile in self.tiles):
            return tuple(self._runs(places))
        inserts, row = [], 0
        for index, tile in enumerate(self.tiles):
            start, end = places[row], places[row + tile.tokens - 1] + 1
            if end - start != tile.tokens:
                problem = f"image {index} fills {tile.tokens} tokens, which must stand together"
                raise invalid(self.given.field, f"{problem} in the prompt")
            inserts.append(Insert.of(start, end, tile.values, is_image=True, grid=tile.grid))
            row += tile.tokens
        return tuple(inserts)

    def _runs(self, places: Sequence[int]) -> Iterator[Insert]:
        values = array("f")
        for tile in self.tiles:
            values += tile.values
        width, largest = len(values) // len(places), max(tile.tokens for tile in self.tiles)
        for _, members in itertools.groupby(range(len(places)), lambda row: places[row] - row):
            rows = list(members)
            # Such a run takes one step, with a mask that grows with the square of its length.
            if self.encoder.is_two_way and len(rows) > largest:
                problem = f"{len(rows)} image tokens stand together, but no image fills over"
                advice = "put another token between two images"
                raise invalid(self.given.field, f"{problem} {largest}: {advice}")
            run = values[rows[0] * width : (rows[-1] + 1) * width]
            start, end = places[rows[0]], places[rows[-1]] + 1
            yield Insert.of(start, end, run, is_image=True, is_whole=self.encoder.is_two_way)

    def _remote_url(self, index: int) -> str | None:
        url = self.given.urls[index] if self.given.urls else ""
        return url if downloads.is_remote(url) else None

    def _first_effort(self, index: int) -> Effort:
        is_long = self.given.urls and len(self.given.urls[index]) > _LIGHT_URL_CHARS
        return "medium" if is_long else "light"

    def _read(self, index: int) -> bytes:
        if self.given.files:
            return self.given.files[index]
        return downloads.read_image_url(self.given.field, self.given.urls[index])

    def _least_tokens(self, index: int) -> int:
        return self.encoder.least_tokens(None if self._remote_url(index) else self._read(index))

    async def _add_file(self, index: int, room: int) -> Ids:
        threads, read = self.deployment.executors, partial(self._read, index)
        if (url := self._remote_url(index)) is None:
            return await self._add_image(read, room, self._first_effort(index))
        async with threads.download_turns.take(downloads.site_of(url)):
            file = await executors.run(threads.downloads, read)
            least = partial(self.encoder.least_tokens, file)
            self._check_room(room - await executors.run(threads.images["light"], least))
            return await self._add_image(lambda: file, room, "light")

    async def _add_image(self, read: Callable[[], bytes], room: int, first: Effort) -> Ids:
        """Try each effort from `first` on, so that a slow file keeps no quicker one waiting."""
        threads, like_vllm = self.deployment.executors, self.given.like_vllm

        def preprocess(effort: Effort) -> tuple[Ids, Sequence[Any]]:
            return self.encoder.preprocess(read(), room, like_vllm=like_vllm, effort=effort)

        async def add(effort: Effort) -> Ids:
            async with threads.image_turns[effort]:
                pool = threads.images[effort]
                ids, tiles = await executors.run(pool, partial(preprocess, effort))
                self._check_room(room - len(ids))
                await self._add_tiles(tiles)
                return ids

        for effort in _ON_THREADS[_ON_THREADS.index(first) :]:
            with contextlib.suppress(HeavyImageError):
                return await add(effort)
        return await add("heavy")

    async def _add_tiles(self, tiles: Sequence[Any]) -> None:
        pool = self.deployment.executors.vision
        for tile in tiles:
            self.tiles.append(await executors.run(pool, partial(self.encoder.encode, tile)))
            self.rows += self.tiles[-1].tokens

    def _check_room(self, spare: int) -> None:
        if spare < 0:
            limit = self.longest_prompt
            raise invalid(self.given.field, f"with its images the prompt has over {limit} tokens")

    def _misfit(self, places: int, more: str = "") -> CallError:
        problem = f"the prompt has {places} image tokens, but the images fill {self.rows}{more}"
        return invalid(self.given.field, problem)

    @contextlib.contextmanager
    def _blaming(self, subject: str) -> Iterator[None]:
        try:
            yield
        except NoMemoryError as error:  # The weights are released.
            raise CallError(ErrorKind.UNAVAILABLE, str(error)) from None
        except InputError as error:
            blamed = self.given.tensors_field if error.part == "tensors" else self.given.field
            raise invalid(blamed, f"{subject} {error}".lstrip()) from None


def _run_ends(pieces: Sequence[Ids], token_id: int) -> list[int]:
    """Count this token up to the end of each of its runs."""
    runs = (run for ids in pieces for token, run in itertools.groupby(ids) if token == token_id)
    return list(itertools.accumulate(len(list(run)) for run in runs))


def _tensor(given: TensorInput) -> RawTensor:
    field, data, shape, dtype = given
    checks.one_of(f"{field}.dtype", dtype, list(_ITEM_BYTES))
    checks.count(f"{field}.shape", len(shape), _MOST_DIMENSIONS)
    if not data or len(data) != math.prod(shape) * _ITEM_BYTES[dtype]:
        raise invalid(f"{field}.data", f"has {len(data)} bytes for a {dtype} {list(shape)}")
    return RawTensor(data, tuple(shape), dtype)


def _placeholders(given: ImageInput, prompt_length: int) -> list[range]:
    ranges, end = [], 0
    for offset, length in given.placeholders:
        if offset < end or not 0 < length <= prompt_length - offset:
            raise invalid(
                given.placeholders_field,
                f"must be in order, apart, not empty and within the {prompt_length} prompt tokens",
            )
        end = offset + length
        ranges.append(range(offset, end))
    return ranges
