"""The format of HTTP recordings, and a caller that writes down what it sends and gets.

tests/recordings/README.md describes the format.
"""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

from tests.support import http
from tests.support.recorded_differences import differences

FORMAT, VERSION = "sglang-scheduler-http-recording", 1

# These differ between two runs, so only their type is kept.
_VOLATILE = re.compile(
    r"created|timestamp|process_start_time|e2e_latency|queue_time|\w+_(ts|time|latency|throughput)"
)
_RANDOM_ID = re.compile(r"(?<![0-9a-f])(?:[0-9a-f]{32}|(?<=call_)[0-9a-f]{24})(?![0-9a-f])")
_PATH = re.compile(r"""(?<![\w.:/>)\]-])/[\w.-]+(?:/[^\s"',:;()]+){2,}""")
_CLOCK = re.compile(r"\[\d\d:\d\d:\d\d\]")  # The grammar compiler dates its errors.
_NUMBERS_KEPT = 8  # A longer list of floats is a vector, and only its start is stored.


def write(path, exchanges, **about):
    lines = [{"format": FORMAT, "version": VERSION, **about}, *exchanges]
    path.write_text("".join(json.dumps(x, separators=(",", ":")) + "\n" for x in lines), "utf-8")


def read(path):
    header, *exchanges = map(json.loads, path.read_text("utf-8").splitlines())
    if header.get("format") != FORMAT:
        raise ValueError(f"{path.name} is not an HTTP recording")
    if header.get("version") != VERSION:
        raise ValueError(f"{path.name} has version {header.get('version')}, not {VERSION}")
    return exchanges


def refresh(path, exchanges, **about):
    """Rewrites the exchanges that have changed by more than a rounding, and leaves the others."""
    stored = {each["name"]: each for each in (read(path) if path.exists() else ())}

    def kept(fresh):
        old = stored.get(fresh["name"])
        return fresh if old is None or any(differences(old, fresh, free=())) else old

    write(path, map(kept, exchanges), **about)


def kind_of(value):
    """Stands for a value that depends on timing, and keeps the keys of any object in it."""
    if isinstance(value, dict):
        return {key: kind_of(each) for key, each in value.items()}
    if isinstance(value, list):
        return [kind for kind, _ in itertools.groupby(map(kind_of, value))]
    if isinstance(value, str):
        return "<string>"
    return "<number>" if type(value) in (int, float) else value


def loosely(*keys):
    """Returns a `keep` under which these keys, at any depth, have only their kind of value."""

    def keep(value):
        if isinstance(value, dict):
            return {k: kind_of(v) if k in keys else keep(v) for k, v in value.items()}
        return list(map(keep, value)) if isinstance(value, list) else value

    return keep


class Caller:
    """Sends the cases' requests to one server, and keeps each exchange under a unique name.

    A request names a folder or a port of this run by a key of `places`, such as "<model>", and
    so does the stored reply.
    """

    def __init__(self, url, key, places):
        self.url, self.key, self.places = url, key, places
        self.exchanges, self.case = [], ""

    def get(self, name, path, **options):
        return self.send(name, "GET", path, **options)

    def post(self, name, path, body=None, **options):
        return self.send(name, "POST", path, body, **options)

    def send(self, name, method, path, body=None, **options):
        return self.begin(name, method, path, body, **options).result()

    def begin(self, name, method, path, body=None, *, keep=lambda body: body, with_key=True):
        """Returns a future of the stored body. `keep` reduces a reply to what is repeatable."""
        exchange = self._opened(name, method, path, body)

        def call():
            key = self.key if with_key else None
            reply = http.request(self.url, method, path, self._placed(body), key=key)
            kind = reply.headers.get_content_type() if reply.data else None
            content = self._scrubbed(_content(reply, kind))
            exchange.update(status=reply.status, type=kind)
            exchange["body"] = keep(content) if reply.status == 200 else content
            return exchange["body"]

        pool = ThreadPoolExecutor(1)
        try:
            return pool.submit(call)
        finally:
            pool.shutdown(wait=False)

    def aside(self, method, path, body=None):
        """Makes a call that is not stored."""
        return http.request(self.url, method, path, self._placed(body), key=self.key)

    def note(self, name, path, body, last_event):
        """Stores a stream that the case has read for itself."""
        reply = {"status": 200, "type": "text/event-stream", "body": [self._scrubbed(last_event)]}
        self._opened(name, "POST", path, body).update(reply)

    def _opened(self, name, method, path, body):
        request = {"method": method, "path": path}
        if body is not None:
            request |= {"text": body.decode()} if isinstance(body, bytes) else {"json": body}
        exchange = {"name": f"{self.case}/{name}", "request": request}
        assert all(each["name"] != exchange["name"] for each in self.exchanges), exchange["name"]
        self.exchanges.append(exchange)
        return exchange

    def _placed(self, body):
        if not isinstance(body, dict):
            return body
        return {k: self.places.get(v, v) if isinstance(v, str) else v for k, v in body.items()}

    def _scrubbed(self, value):
        if isinstance(value, dict):
            return {
                key: kind_of(each) if _VOLATILE.fullmatch(key) else self._scrubbed(each)
                for key, each in value.items()
            }
        if isinstance(value, list):
            if len(value) > _NUMBERS_KEPT and all(type(each) is float for each in value):
                value = [*value[:_NUMBERS_KEPT], f"<{len(value)} in all>"]
            return list(map(self._scrubbed, value))
        if isinstance(value, str):
            for name, place in self.places.items():
                value = value.replace(place, name) if isinstance(place, str) else value
            return _RANDOM_ID.sub("<id>", _PATH.sub("<path>", _CLOCK.sub("[time]", value)))
        return round(value, 5) if isinstance(value, float) else value


def _content(reply, kind):
    if kind == "application/json":
        return reply.json()
    if kind != "text/event-stream":
        return reply.text
    data = [block.removeprefix("data: ") for block in reply.text.split("\n\n") if block]
    return sorted((each if each == "[DONE]" else json.loads(each) for each in data), key=_sample)


def _sample(event):
    """Samples race each other, so events are sorted by theirs. Those of no sample stay last."""
    holder = (event.get("choices") or [event])[0] if isinstance(event, dict) else {}
    is_of_a_sample = holder.keys() & {"index", "meta_info"}
    return holder.get("index", 0) if is_of_a_sample else float("inf")
