"""The Go example gateway, built and running on loopback."""

import contextlib
import json
import subprocess
import urllib.request


@contextlib.contextmanager
def go_gateway(go_program, *, chat, embed=()):
    """Yields its base URL. `chat` and `embed` are workers' addresses."""
    flags = ["-listen", "127.0.0.1:0", "-chat", ",".join(chat), "-embed", ",".join(embed)]
    command = [go_program("examples/gateway"), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.kill()


def reply_text(url, **body):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data = json.dumps({"model": "chat", **body}).encode()
    with direct.open(f"{url}/chat/completions", data, timeout=60) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
