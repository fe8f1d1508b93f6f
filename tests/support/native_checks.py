"""Each native op against its torch op, on the shapes that `chance` draws from SIZES."""

import gguf
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sglang_ref_server.engine.runner import Span
from sglang_ref_server.model.batch import build_batch
from sglang_ref_server.model.llama.rope import Rope
from sglang_ref_server.model.ops import Expert, KvShape, q8
from sglang_ref_server.model.ops.interface import RmsNorm, run_prelude
from sglang_ref_server.model.ops.torch_ops import TorchOps
from sglang_ref_server.model.page_tables import PageTables

CPU = torch.device("cpu")
REFERENCE = TorchOps(CPU, torch.float32)
CLOSE = {"atol": 2e-5, "rtol": 2e-5}
SIZES = [1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 64, 95, 130, 257]


def linear_and_lookup(ops, chance, dtype):
    rows, inputs = chance.choice(SIZES), chance.choice([*SIZES, 2100])
    outputs = chance.choices(SIZES, k=chance.randint(1, 3))
    weights = [(torch.randn(size, inputs) / inputs**0.5).to(dtype) for size in outputs]
    biases = [torch.randn(size).to(dtype) for size in outputs] if chance.random() < 0.5 else []
    ours, theirs = (each.linear(weights, biases) for each in (ops, REFERENCE))
    x, residual = torch.randn(rows, inputs), torch.randn(rows, sum(outputs))
    assert_close(ours(x), theirs(x), **CLOSE)
    assert_close(ours(x, residual.clone()), theirs(x, residual.clone()), **CLOSE)
    for size in (1, 2, 5):
        assert torch.equal(ours(x), torch.cat([ours(part) for part in x.split(size)]))

    ids = torch.randint(outputs[0], (rows,), dtype=torch.int32)
    assert torch.equal(ops.embedding(weights[0]).lookup(ids), weights[0][ids].float())


def packed_linear_and_lookup(ops, chance):
    """Any bytes will do as Q8_0. The gguf library says what they mean."""

    def packed(outputs):
        scales = (torch.randn(outputs, count, 1) * chance.choice([1e-6, 1e-2, 1e3])).half()
        values = torch.randint(256, (outputs, count, 32), dtype=torch.uint8)
        return torch.cat([scales.view(torch.uint8), values], dim=2)

    rows, count = chance.choice(SIZES), chance.choice([1, 2, 3, 18, 67])
    parts = [packed(size) for size in chance.choices(SIZES, k=chance.randint(1, 3))]
    blocks = torch.cat(parts)
    floats = gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType.Q8_0)
    floats = torch.from_numpy(floats)
    biases = [torch.randn(len(floats))] if chance.random() < 0.5 else []
    ours, plain = ops.linear(parts, biases), ops.linear([floats], biases)
    x, residual = torch.randn(rows, 32 * count), torch.randn(rows, len(floats))
    assert torch.equal(ours(x, residual.clone()), plain(x, residual.clone()))
    for size in (rows, 1, 2, 5):
        assert torch.equal(torch.cat([ours(part) for part in x.split(size)]), plain(x))
    assert torch.equal(ours.matrix(), floats) and torch.equal(q8.as_floats(blocks), floats)
    assert torch.equal(ours.blocks(), blocks) and plain.blocks() is None
    mixed = ops.linear([blocks, floats.bfloat16()])
    assert torch.equal(mixed.matrix(), torch.cat([floats, floats.bfloat16()]))

    ids = torch.randint(len(floats), (rows,), dtype=torch.int32)
    assert torch.equal(ops.embedding(blocks).lookup(ids), floats[ids])


def norm_and_gate(ops, chance):
    rows, width = chance.choice(SIZES), chance.choice(SIZES)
    x, weight = torch.randn(rows, 2 * width) * chance.choice([1e-3, 1, 60]), torch.randn(2 * width)
    assert_close(ops.rms_norm(x, weight, 1e-5), REFERENCE.rms_norm(x, weight, 1e-5), **CLOSE)
    assert_close(ops.silu_gate(x), REFERENCE.silu_gate(x), **CLOSE)


def fused_products(ops, chance):
    rows, inputs, outputs = chance.choices(SIZES, k=3)
    weight = torch.randn(outputs, inputs) / inputs**0.5
    ours, theirs = (each.linear([weight]) for each in (ops, REFERENCE))
    for before in (RmsNorm(torch.randn(inputs), 1e-5), "silu", "gelu"):
        x = torch.randn(rows, inputs if isinstance(before, RmsNorm) else 2 * inputs)
        sums = torch.randn(rows, outputs)
        fused = ops.project(before, ours, x, sums.clone())
        assert_close(fused, REFERENCE.project(before, theirs, x, sums.clone()), **CLOSE)
        assert torch.equal(fused, ours(run_prelude(ops, before, x), sums))


def gelu_scale_and_added_norm(ops, chance):
    rows, width = chance.choice(SIZES), chance.choice(SIZES)
    x, weight = torch.randn(rows, 2 * width) * chance.choice([1e-3, 1, 60]), torch.randn(2 * width)
    # In float32, torch's 1 + tanh loses the small values that a large `up` would bring back.
    assert_close(ops.gelu_gate(x), REFERENCE.gelu_gate(x.double()).float(), **CLOSE)
    assert torch.equal(ops.scale(x.clone(), 48**0.5), REFERENCE.scale(x.clone(), 48**0.5))
    hidden = torch.randn_like(x)
    sums = [each.add_rms_norm(x.clone(), weight, 1e-5, hidden.clone()) for each in (ops, REFERENCE)]
    assert_close(*sums, **CLOSE)


def mixture_of_experts(ops, chance):
    rows, width, size = chance.choices(SIZES, k=3)
    count = chance.choice([1, 3, 17])
    options = chance.randint(1, min(count, 8)), chance.random() < 0.5

    def matrix(outputs, inputs):
        dtype = chance.choice([torch.float32, torch.float16, torch.bfloat16])
        return (torch.randn(outputs, inputs) / (4 * inputs) ** 0.5).to(dtype)

    pairs = [(matrix(2 * size, width), matrix(width, size)) for _ in range(count)]
    ours, theirs = (
        each.experts([Expert(each.linear([first]), each.linear([last])) for first, last in pairs])
        for each in (ops, REFERENCE)
    )
    x, hidden = torch.randn(2, rows, width)
    logits = (torch.randn(rows, count) * 3).round(decimals=chance.choice([0, 4]))  # Some tie.
    found, expected, alone = (hidden.clone() for _ in range(3))
    assert torch.equal(ours(x, logits, *options, found), theirs(x, logits, *options, expected))
    assert_close(found, expected, **CLOSE)
    for row in range(rows):
        ours(x[row, None], logits[row, None], *options, alone[row, None])
    assert torch.equal(found, alone)

    logits[0] = torch.nan  # A broken row shows, and harms no other.
    assert ours(x, logits, *options, hidden).max() < count
    assert hidden[0].isnan().all() and torch.equal(hidden[1:], found[1:])


def log_softmax_and_top(ops, chance):
    rows, width = chance.choice(SIZES), chance.choice([*SIZES, 50_001])
    logits = (torch.randn(rows, width) * 8).round(decimals=chance.choice([0, 4]))
    logits[:, 1::5] = -torch.inf
    temperatures = chance.choices([1.0, 0.05, 3.0], k=rows)
    exact = REFERENCE.log_softmax(logits.double(), temperatures).float()
    assert_close(ops.log_softmax(logits, temperatures), exact, **CLOSE)
    count = min(chance.choice([1, 5, 300]), width)
    assert torch.equal(ops.top(logits, count), REFERENCE.top(logits, count))


def rotary_store_page_copies_and_attention(ops, chance):
    kv_heads, group = chance.choice([1, 2, 3]), chance.choice([1, 2, 3, 7, 16])
    head_dim, page_size = chance.choice([2, 20, 34, 64, 130]), chance.choice([1, 3, 8, 16, 48])
    lengths = chance.choices(SIZES, k=3)
    pages_each = max(lengths) // page_size + 1
    free = chance.sample(range(6 * pages_each), k=6 * pages_each)
    tables = [[free.pop() for _ in range(pages_each)] for _ in lengths]
    shape = KvShape(
        layers=2,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_dim=head_dim,
        page_count=6 * pages_each,
        page_size=page_size,
    )
    caches = [each.kv_cache(shape) for each in (ops, REFERENCE)]
    rope = Rope(torch.rand(head_dim // 2)).table(max(lengths))
    norms = chance.choice([None, (torch.randn(head_dim), torch.randn(head_dim))])
    window = chance.choice([None, None, 1, 5, 40])

    done = [0] * len(lengths)
    while done != lengths:
        spans = []
        for index, length in enumerate(lengths):
            if count := min(chance.choice([1, 1, 13, 100]), length - done[index]):
                spans.append(Span([0] * count, done[index], tables[index], []))
                done[index] += count
        batch = build_batch(spans, page_size, PageTables(CPU))
        qkv = torch.randn(len(batch.token_ids), (shape.heads + 2 * kv_heads) * head_dim)
        results = []
        for cache in caches:
            attention = cache.attention(batch, rope)
            queries = attention.rotate_and_store(1, qkv.clone(), norms, 1e-6)
            results.append((queries, attention.attend(1, queries, window)))
        assert_close(*results, **CLOSE)
        # The first sequence moves to other pages.
        moved = [free.pop() for _ in tables[0]]
        for cache in caches:
            cache.copy_pages(list(zip(tables[0], moved, strict=True)))
        free[:0], tables[0] = tables[0], moved


def attention_over_shared_pages(ops, chance):
    """Sequences fork from each other's pages, and one batch continues them all."""
    kv_heads, group = chance.choice([1, 2]), chance.choice([1, 3, 4, 7])
    head_dim, page_size = chance.choice([2, 20, 64]), chance.choice([1, 3, 8, 16, 16, 48])
    window = chance.choice([None, None, 5, 40, 100])
    spans, pages = [], 0
    for _ in range(chance.choice([2, 5, 14])):
        parent = chance.choice(spans) if spans and chance.random() < 0.9 else Span([], 0, [], [])
        inherited = chance.choice([parent.end, chance.randint(0, parent.end)]) // page_size
        end = inherited * page_size + chance.choice([1, 2, *SIZES])
        table = [*parent.page_ids[:inherited], *range(pages, pages + end // page_size + 1)]
        pages = table[-1] + 1
        count = min(chance.choice([1, 1, 1, 2, 13]), end)
        spans.append(Span([0] * count, end - count, table, []))
    chance.shuffle(spans)
    shape = KvShape(
        layers=1,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_dim=head_dim,
        page_count=pages,
        page_size=page_size,
    )
    ours, theirs = (each.kv_cache(shape) for each in (ops, REFERENCE))
    rope = Rope(torch.rand(head_dim // 2)).table(max(span.end for span in spans))
    stored = torch.randn(pages * page_size, 2 * kv_heads * head_dim)
    qkvs = [torch.randn(len(s.token_ids), (group + 2) * kv_heads * head_dim) for s in spans]

    def attend(cache, spans, qkvs):
        attention = cache.attention(build_batch(spans, page_size, PageTables(CPU)), rope)
        queries = attention.rotate_and_store(0, torch.cat(qkvs), None, 1e-6)
        cache.write(torch.arange(len(stored)), stored)
        return attention.attend(0, queries, window)

    together = attend(ours, spans, qkvs)
    assert_close(together, attend(theirs, spans, qkvs), **CLOSE)
    alone = [attend(ours, [span], [qkv]) for span, qkv in zip(spans, qkvs, strict=True)]
    assert torch.equal(together, torch.cat(alone))


def one_tokens_attention(ops, chance):
    samples, kv_heads, group = chance.choices([1, 2, 3], k=3)
    tokens, key_dim, value_dim = chance.choices(SIZES, k=3)
    queries, scale = torch.randn(samples, kv_heads * group, 1, key_dim), key_dim**-0.5
    keys, values = (
        torch.randn(samples, tokens, kv_heads, dim).transpose(1, 2) for dim in (key_dim, value_dim)
    )
    seen = chance.choice([None, torch.rand(samples, 1, 1, tokens) < 0.7])
    expected = F.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True)
    found = ops.attend_one(queries, keys, values, seen, scale)
    assert_close(found, expected.transpose(1, 2), **CLOSE)


def one_tokens_convolution(ops, chance):
    (samples, channels), width = chance.choices(SIZES, k=2), chance.randint(1, 5)
    states, x = torch.randn(samples, channels, width), torch.randn(samples, channels, 1)
    weight, bias = torch.randn(channels, 1, width), chance.choice([None, torch.randn(channels)])
    shifted = torch.cat([states[..., 1:], x], -1)
    expected = F.silu(F.conv1d(shifted, weight, bias, groups=channels))
    assert_close(ops.convolve(states, x, weight, bias), expected, **CLOSE)
    assert torch.equal(states, shifted)


def products_that_read_ahead(ops, chance):
    """Idle threads read the next matrix, also while it is being freed."""
    weights = [torch.randn(chance.choices(SIZES, k=2)) / 16 for _ in range(3)]
    matrices = [ops.embedding(weight) for weight in weights]
    while matrices:
        for matrix, weight in [*zip(matrices, weights, strict=False)] * 3:
            x = torch.randn(1, weight.size(1))
            assert_close(matrix.apply(x, None), x @ weight.T, **CLOSE)
        del matrices[0], weights[0]
