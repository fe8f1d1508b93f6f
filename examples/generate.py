"""Stream three samples with logprobs from a worker: python examples/generate.py HOST:PORT"""

import argparse
import math
import sys

from sglang_scheduler import Completion, Delta, SchedulerClient, SchedulerError
from sglang_scheduler.text import Tokenizer

SAMPLES = 3
COLUMN_WIDTH = 26


def describe(delta: Delta) -> str:
    """Show the new text, or the ids of tokens that have none yet, with the logprob."""
    text = repr(delta.text) if delta.text else str(delta.token_ids)
    return f"{sum(entry.logprob for entry in delta.logprobs):6.2f} {text}"


def print_row(cells: dict[int, str]) -> None:
    line = "".join(cells.get(index, "").ljust(COLUMN_WIDTH) for index in range(SAMPLES))
    print(line.rstrip(), flush=True)


def summarise(completion: Completion, tokenizer: Tokenizer) -> None:
    total = sum(entry.logprob for entry in completion.logprobs)
    print(f"\nsample {completion.index}: {completion.text!r}")
    print(f"  finish reason {completion.finish_reason}, total logprob {total:.2f}")
    if completion.logprobs:
        doubt = min(completion.logprobs, key=lambda entry: entry.logprob)

        def odds(token_id: int, logprob: float) -> str:
            token = tokenizer.token_bytes(token_id).decode(errors="replace")
            return f"{token!r} {math.exp(logprob):.1%}"

        best = ", ".join(odds(*candidate) for candidate in doubt.top.items())
        print(f"  least likely token: {odds(doubt.token_id, doubt.logprob)} (best there: {best})")


def run(client: SchedulerClient, prompt: str) -> None:
    with client.stream(
        prompt, n=SAMPLES, max_new_tokens=16, temperature=0.8, top_p=0.9, top_logprobs=2
    ) as events:
        print(f"prompt: {prompt!r}\n")
        print_row({index: f"sample {index}" for index in range(SAMPLES)})
        # The samples interleave, so each has a column, and a row is printed once it is full.
        row: dict[int, str] = {}
        for event in events:
            if isinstance(event, Delta):
                if event.index in row:
                    print_row(row)
                    row = {}
                row[event.index] = describe(event)
        print_row(row)
        result = events.result()

    for completion in result.completions:
        summarise(completion, client.tokenizer())
    usage = result.usage
    print(
        f"\n{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached), "
        f"{usage.completion_tokens} generated"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="HOST:PORT or grpc://HOST:PORT")
    parser.add_argument("--prompt", default="The best thing about living by the sea is")
    args = parser.parse_args()
    try:
        with SchedulerClient(args.target) as client:
            run(client, args.prompt)
    except (SchedulerError, ValueError) as error:
        sys.exit(f"{args.target}: {error}")


if __name__ == "__main__":
    main()
