"""Start a server, stream from it with the Python client and with the Go client, and stop it."""

import argparse
import subprocess
import sys
from pathlib import Path

from sglang_scheduler import SchedulerClient
from sglang_scheduler.text import Tokenizer

ROOT = Path(__file__).resolve().parent.parent
GO_PROMPT = "The capital of France is"


def run_clients(address: str) -> None:
    print("\n== Python: text in, text out", flush=True)
    subprocess.run([sys.executable, ROOT / "examples" / "generate.py", address], check=True)

    with SchedulerClient(address) as client:
        ids = Tokenizer.load(client.model_info().tokenizer_path).encode(GO_PROMPT)
    print(f"\n== Go: the token ids of {GO_PROMPT!r} in, token ids out", flush=True)
    program = ["go", "run", "./examples/generate", "-target", address]
    subprocess.run(
        [*program, "-ids", ",".join(map(str, ids))], cwd=ROOT / "bindings" / "golang", check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model

    print(f"== Starting sglang-ref-server on {model}; the first run downloads it", flush=True)
    command = [sys.executable, "-m", "sglang_ref_server", "--model-path", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            ready = server.stdout.readline()
            if not ready:
                sys.exit("The server did not start.")
            print(ready, end="", flush=True)
            run_clients(ready.split()[1])
        finally:
            print("\n== Stopping the server", flush=True)
            server.terminate()


if __name__ == "__main__":
    main()
