"""Each Triton op against the torch op in float32, for the interpreter and for tests/gpu."""

import math
import random
from dataclasses import dataclass

import torch

from sglang_ref_server.engine.request import Sampling
from sglang_ref_server.engine.runner import Span
from sglang_ref_server.model.batch import build_batch
from sglang_ref_server.model.ops import KvShape
from sglang_ref_server.model.ops.cuda import TritonOps
from sglang_ref_server.model.ops.torch_ops import TorchOps
from sglang_ref_server.model.page_tables import PageTables
from tests.support import sampling

TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
EPS = 0.01  # Large enough to matter.


@dataclass(frozen=True)
class Case:
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    spans: tuple[tuple[int, int], ...]  # Cached tokens, new tokens.
    window: int | None = None
    qk_norm: bool = False


CASES = {
    "prefill": Case(6, 2, 20, 7, ((0, 29), (70, 3), (5, 1)), qk_norm=True),
    "prefill-narrow-window": Case(1, 1, 6, 1, ((0, 70), (90, 5)), window=3),
    "prefill-wide-window": Case(7, 1, 80, 16, ((130, 11), (0, 2)), window=67),
    "mixed": Case(4, 2, 16, 5, ((150, 1), (0, 9), (0, 1), (20, 2), (70, 1)), window=100),
    "decode": Case(6, 2, 20, 7, ((0, 1), (64, 1), (300, 1))),
    "decode-window": Case(3, 3, 34, 3, ((2, 1), (200, 1)), window=75, qk_norm=True),
    "decode-large-group": Case(17, 1, 128, 256, ((257, 1),)),
}


def random_case(seed):
    chance = random.Random(seed)
    kv_heads, most_new = chance.choice([1, 2, 3]), chance.choice([1, 40])
    spans = [(chance.randrange(200), chance.randint(1, most_new)) for _ in range(3)]
    return Case(
        kv_heads * chance.choice([1, 3, 4]),
        kv_heads,
        chance.choice([2, 24, 64, 96, 256]),
        chance.choice([1, 5, 16, 100]),
        tuple(spans),
        chance.choice([None, 1, 16, 65]),
        chance.random() < 0.5,
    )


class Pair:
    """Both back ends, and seeded inputs that are exact in the type under test."""

    def __init__(self, device, dtype):
        self.device, self._tolerance = torch.device(device), TOLERANCE[dtype]
        self.ours = TritonOps(self.device, getattr(torch, dtype))
        self.exact = TorchOps(self.device, torch.float32)
        self._generator = torch.Generator().manual_seed(0)

    def noise(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device, self.ours.dtype)

    def agree(self, found, expected):
        assert found.dtype == self.ours.dtype
        limits = {"atol": self._tolerance, "rtol": self._tolerance}
        torch.testing.assert_close(found.float(), expected, equal_nan=True, **limits)


def wide(tensor):
    return tensor.to(torch.float32, copy=True)


def check_row_ops(device, dtype, width):
    pair = Pair(device, dtype)
    x, weight = pair.noise(3, width), pair.noise(width)
    x[0] *= 300  # Its squares overflow float16.
    pair.agree(pair.ours.rms_norm(x, weight, EPS), pair.exact.rms_norm(wide(x), wide(weight), EPS))
    gate_up = 4 * pair.noise(3, 2 * width)
    pair.agree(pair.ours.silu_gate(gate_up), pair.exact.silu_gate(wide(gate_up)))


def check_attention(device, dtype, case, first_page=0):
    """With `first_page`, the spans lie that far into our pool; earlier pages are never touched."""
    pair = Pair(device, dtype)
    counts = [math.ceil(sum(span) / case.page_size) for span in case.spans]
    page_count = sum(counts) + 2
    order = iter(random.Random(0).sample(range(page_count), page_count))
    pages = [[next(order) for _ in range(count)] for count in counts]
    rope_table = pair.noise(max(map(sum, case.spans)), case.head_dim).float().cos()
    layer = 0 if first_page else 1

    def start(ops, skipped):
        shape = KvShape(
            layers=layer + 1,
            heads=case.heads,
            kv_heads=case.kv_heads,
            head_dim=case.head_dim,
            page_count=skipped + page_count,
            page_size=case.page_size,
        )
        spans = [
            Span([0] * new, cached, [skipped + page for page in own], [])
            for (cached, new), own in zip(case.spans, pages, strict=True)
        ]
        cache = ops.kv_cache(shape)
        attention = cache.attention(
            build_batch(spans, case.page_size, PageTables(pair.device)), rope_table
        )
        return attention, cache.pool[:, skipped * case.page_size :]

    (ours, our_pool), (exact, exact_pool) = start(pair.ours, first_page), start(pair.exact, 0)
    our_pool.fill_(math.nan)  # Reading any slot that was never written spoils the result.
    for (cached, _), own in zip(case.spans, pages, strict=True):
        slots = [page * case.page_size + i for page in own for i in range(case.page_size)][:cached]
        our_pool[layer, slots] = pair.noise(cached, 2 * case.kv_heads, case.head_dim)
    exact_pool.copy_(our_pool)

    tokens = sum(new for _, new in case.spans)
    qkv = pair.noise(tokens, (case.heads + 2 * case.kv_heads) * case.head_dim)
    norms = (pair.noise(case.head_dim), pair.noise(case.head_dim)) if case.qk_norm else None
    expected = exact.rotate_and_store(layer, wide(qkv), norms and tuple(map(wide, norms)), EPS)
    queries = ours.rotate_and_store(layer, qkv, norms, EPS)
    pair.agree(queries, expected)
    pair.agree(our_pool, exact_pool)

    exact_pool.copy_(our_pool)
    expected = exact.attend(layer, wide(queries), case.window)
    assert expected.isfinite().all()
    pair.agree(ours.attend(layer, queries, case.window), expected)


def check_draws(device, vocab):
    sampling.check_draws(Pair(device, "float32").ours, random.Random(vocab), vocab)


def check_draws_against_torch(device):
    """A real vocabulary, whose logits tie as a half type's do."""
    pair = Pair(device, "float32")
    logprobs = (3 * pair.noise(3, 128256)).bfloat16().float().log_softmax(dim=1)
    arguments = logprobs, [Sampling(top_p=0.9), Sampling(top_k=50), Sampling()], [0.3, 0.9, 0.6]
    assert pair.ours.draw(*arguments).tolist() == pair.exact.draw(*arguments).tolist()


def check_draw_edges(device):
    """Ties that span blocks, sums that meet a limit exactly, bans, and rows with no token."""
    ops, last = Pair(device, "float32").ours, math.nextafter(1, 0)
    ids = [1, 4095, 4096, 8999]
    row = torch.full((9001,), -math.inf, device=ops.device)
    row[ids] = math.log(0.25)
    cases = [
        (Sampling(), 0.0, 1),
        (Sampling(), math.nextafter(0.5, 0), 4095),
        (Sampling(), 0.5, 4096),
        (Sampling(), last, 8999),
        (Sampling(top_k=1), last, 1),
        (Sampling(top_k=3), last, 4096),
        (Sampling(top_k=7), last, 8999),
        (Sampling(top_p=1e-9), last, 1),
        (Sampling(min_p=1.0), last, 8999),
    ]
    options, uniforms, expected = zip(*cases, strict=True)
    assert tuple(ops.draw(row.expand(len(cases), -1), options, uniforms).tolist()) == expected
    spoilt = torch.full_like(row, math.nan).expand(len(cases), -1)
    assert all(0 <= token < len(row) for token in ops.draw(spoilt, options, uniforms).tolist())


def check_large_offsets(device, name):
    case = CASES[name]
    page_values = case.page_size * 2 * case.kv_heads * case.head_dim
    check_attention(device, "float16", case, first_page=2**31 // page_values + 1)
