"""Prometheus metrics over HTTP, under SGLang's names."""

from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...config import StartupError
from ..deployment import Deployment
from .reports import LoadReport

_LABEL = "model_name"
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]


class Metrics:
    """Serves the metrics port. The event loop reports to it, and its own threads call `collect`."""

    def __init__(self, deployment: Deployment, load: Callable[[], LoadReport]) -> None:
        self._load = load
        self._model = deployment.served_model_name
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def histogram(name: str, meaning: str) -> Histogram:
            made = Histogram(
                f"sglang:{name}", meaning, [_LABEL], registry=registry, buckets=_SECONDS
            )
            return made.labels(self._model)

        self._first = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between = histogram("inter_token_latency_seconds", "Between a sample's tokens.")
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self._ended = Counter(
            "sglang:num_requests", "Requests that ended.", [_LABEL, "outcome"], registry=registry
        )
        host, port = deployment.config.host.strip("[]"), deployment.config.metrics_port
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise StartupError(
                f"cannot listen on --metrics-port {port}: {error.strerror}"
            ) from None
        self.port = self._server.server_port

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def first_token(self, seconds: float) -> None:
        self._first.observe(seconds)

    def later_tokens(self, count: int, seconds: float) -> None:
        for _ in range(count):
            self._between.observe(seconds / count)

    def request_ended(self, outcome: str, seconds: float) -> None:
        self._whole.observe(seconds)
        self._ended.labels(self._model, outcome).inc()

    def collect(self) -> Iterator[Metric]:
        report = self._load()
        load, gauge, counter = report.engine, GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_running_reqs", "Samples that run.", load.running),
            (gauge, "num_queue_reqs", "Samples that wait.", load.waiting),
            (gauge, "num_grammar_queue_reqs", "Requests being prepared.", report.preparing),
            (gauge, "num_used_tokens", "KV tokens that requests hold.", load.used_tokens),
            (gauge, "token_usage", "Their share of the pool.", report.token_usage),
            (gauge, "cache_hit_rate", "Cached share of all prompt tokens.", load.cache_hit_rate),
            (gauge, "gen_throughput", "Recent output tokens a second.", report.tokens_per_s),
            (counter, "prompt_tokens", "Prompt tokens.", load.prompt_tokens),
            (counter, "cached_tokens", "Prompt tokens from the cache.", load.cached_tokens),
            (counter, "generation_tokens", "Output tokens.", load.generated_tokens),
            (counter, "num_retracted_requests", "Preemptions.", load.preemptions),
        ):
            family = kind(f"sglang:{name}", meaning, labels=[_LABEL])
            family.add_metric([self._model], value)
            yield family
