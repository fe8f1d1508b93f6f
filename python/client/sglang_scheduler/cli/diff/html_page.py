"""`diff`'s findings as one HTML page, with no scripts and nothing to fetch."""

import base64
import hashlib
import html
import re
from collections.abc import Iterator

from sglang_scheduler.cli.diff.printing import describe, gaps, totals
from sglang_scheduler.cli.diff.verdict import Comparison, Divergence, RatedToken, Report
from sglang_scheduler.text import Tokenizer

# This matches control characters, and the marks that would reorder the text around them.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STEPS = (1, 3, 10, 100)  # Each colour but the last ends at so many tolerances.
_UNIT_AT_ZERO = 1e-6  # A tolerance of 0 has no multiples.
_STYLE = """
:root { color-scheme: light dark; --page: #fff; --card: #f6f7f9; --ink: #1b1f24; --dim: #59626e;
  --line: #d3d8df; --good: #17692f; --bad: #b3261e;
  --g0: #e4e8ed; --g1: #fdf0b0; --g2: #fdd17a; --g3: #fba36b; --g4: #f4777f }
@media (prefers-color-scheme: dark) { :root { --page: #111418; --card: #191d23; --ink: #eceff3;
  --dim: #9da7b3; --line: #363d47; --good: #6fd58a; --bad: #ff9088;
  --g0: #2a3039; --g1: #514a1c; --g2: #7a5410; --g3: #a2470f; --g4: #bd2138 } }
body { max-width: 62rem; margin: 0 auto; padding: 1.5rem 1rem 6rem; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0 0 .5rem; font-size: 1.5rem }
h2 { margin: 0 0 .6rem; font-size: 1rem }
h2 span { margin-left: .6rem }
p { margin: .6rem 0 }
small, dt, th, .note { color: var(--dim); font-weight: normal }
.good { color: var(--good) } .bad { color: var(--bad) }
section { margin-top: 1rem; padding: .8rem 1rem; border: 1px solid var(--line);
  border-radius: 8px; background: var(--card) }
dl { display: grid; grid-template-columns: minmax(4.5rem, max-content) minmax(0, 1fr);
  gap: .4rem 1rem; margin: 0; align-items: baseline }
dd { margin: 0 }
.legend { position: sticky; top: 0; z-index: 2; padding: .5rem 0; background: var(--page) }
.legend span { display: inline-block; padding: 0 .5rem; border-radius: 3px }
.text, td { font: 13.5px/1.75 ui-monospace, monospace }
.text { position: relative; white-space: pre-wrap }
.prompt { max-height: 9em; overflow: auto }
.token { padding: 2px 0; border-radius: 3px; box-shadow: inset -1px 0 var(--card);
  white-space: pre }
.g0 { background: var(--g0) } .g1 { background: var(--g1) } .g2 { background: var(--g2) }
.g3 { background: var(--g3) } .g4 { background: var(--g4) }
.split { padding: 2px 4px; border-radius: 3px; box-shadow: inset 0 0 0 2px var(--ink) }
.token:hover, .token:focus { outline: 2px solid var(--ink) }
.token:hover::after, .token:focus::after { content: attr(data-details); position: absolute;
  left: 0; z-index: 1; margin-top: 2em; padding: .2rem .6rem; border-radius: 5px;
  background: var(--ink); color: var(--page); white-space: pre-wrap; pointer-events: none }
table { border-collapse: collapse } th { vertical-align: baseline }
th, td { padding: 0 1.5rem 0 0; text-align: right }
th:first-child, td:nth-child(2) { text-align: left; white-space: pre-wrap }
"""


def render(report: Report, tokenizer: Tokenizer) -> str:
    digest = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    title = "B differs from A" if report.differs else "B agrees with A"
    servers = (f"<dt>{x.label}</dt><dd>{_escape(describe(x))}</dd>" for x in (report.a, report.b))
    sections = "\n".join(_section(each, tokenizer) for each in report.comparisons)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_STYLE}</style></head><body>
<h1 class="{"bad" if report.differs else "good"}">{title}</h1>
<dl>{"".join(servers)}</dl>
<p>{totals(report)}</p>
<p class="note">A gap is the difference between the logprobs that A and B give one of A's greedy
tokens. Hover over a token for its numbers.</p>
<div class="legend">Gap {_legend(report.tolerance)}</div>
{sections}
</body></html>
"""


def _escape(text: str) -> str:
    return html.escape(_UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text))


def _bounds(tolerance: float) -> list[float]:
    return [tolerance, *(step * (tolerance or _UNIT_AT_ZERO) for step in _STEPS[1:])]


def _legend(tolerance: float) -> str:
    bounds = _bounds(tolerance)
    labels = [*(f"≤ {bound:g}" for bound in bounds), f"&gt; {bounds[-1]:g}"]
    keys = (f'<span class="g{level}">{label}</span>' for level, label in enumerate(labels))
    return f'{" ".join(keys)} <span class="split">first diverging token</span>'


def _section(each: Comparison, tokenizer: Tokenizer) -> str:
    rows = [
        f'<dt>Prompt</dt><dd class="text prompt">{_escape(each.prompt)}</dd>',
        f'<dt>{"A" if each.divergence else "Both"}</dt><dd class="text">'
        f"{''.join(_tokens(each, tokenizer))}</dd>",
    ]
    if split := each.divergence:
        rows.append(f'<dt>B</dt><dd class="text">{_output_b(each, split, tokenizer)}</dd>')
        rows.append(f"<dt>Token {split.position}</dt><dd>{_choices(split, tokenizer)}</dd>")
    return (
        f"<section><h2>{each.name.capitalize()} "
        f'<span class="{"bad" if each.differs else "good"}">{each.verdict}</span> '
        f'<span class="note">{gaps(each)}</span></h2><dl>{"".join(rows)}</dl></section>'
    )


def _pieces(
    prompt_ids: list[int], ids: list[int], tokenizer: Tokenizer
) -> Iterator[tuple[range, str]]:
    """Yield positions with the markup that they wrote. A character may take several tokens."""
    decoder = tokenizer.decoder(skip_special_tokens=False, after=prompt_ids)
    start = 0
    for end, token_id in enumerate(ids, start=1):
        text = decoder.push(token_id) + (decoder.flush() if end == len(ids) else "")
        if text or end == len(ids):
            yield range(start, end), _escape(text or "∅").replace("\n", "↵\n")
            start = end


def _tokens(each: Comparison, tokenizer: Tokenizer) -> Iterator[str]:
    ids = [token.token_id for token in each.tokens]
    for positions, markup in _pieces(each.prompt_ids, ids, tokenizer):
        worst = max(each.tokens[at].gap for at in positions)
        level = sum(worst > bound for bound in _bounds(each.tolerance))
        mark = " split" if each.divergence and each.divergence.position in positions else ""
        details = "\n".join(_details(at, each.tokens[at], tokenizer) for at in positions)
        # Closing line ends stay outside, so that the details open under the token's own line.
        inside = markup.rstrip("\n")
        yield (
            f'<span class="token g{level}{mark}" tabindex="0" data-details="{_escape(details)}">'
            f"{inside}</span>{markup[len(inside) :] or '<wbr>'}"
        )


def _details(position: int, token: RatedToken, tokenizer: Tokenizer) -> str:
    return (
        f"token {position}  {tokenizer.token_text(token.token_id)!r}  id {token.token_id}  "
        f"A {token.logprob_a:.5f}  B {token.logprob_b:.5f}  gap {token.gap:.2g}"
    )


def _output_b(each: Comparison, split: Divergence, tokenizer: Tokenizer) -> str:
    parts = []
    for positions, markup in _pieces(each.prompt_ids, each.output_b, tokenizer):
        if split.position in positions:
            parts.append(f'<span class="split">{markup}</span>')
        elif positions.start < split.position:
            parts.append(f'<span class="note">{markup}</span>')
        else:
            parts.append(markup)
    return "".join(parts)


def _choices(split: Divergence, tokenizer: Tokenizer) -> str:
    rows = ["<tr><th></th><td></td><th>id</th><th>on A</th><th>on B</th></tr>"]
    for label, token in (("A", split.a), ("B", split.b)):
        if token is None:
            rows.append(f"<tr><th>{label} has ended</th></tr>")
            continue
        text = _escape(repr(tokenizer.token_text(token.token_id)))
        rows.append(
            f"<tr><th>{label} chose</th><td>{text}</td><td>{token.token_id}</td>"
            f"<td>{token.logprob_a:.4f}</td><td>{token.logprob_b:.4f}</td></tr>"
        )
    return f"<table>{''.join(rows)}</table>"
