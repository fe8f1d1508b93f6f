"""Every way to serve from every release, by the name that its lists and recordings have."""

from dataclasses import dataclass

from engines.releases import RELEASES, Release

# SGLang's HTTP server refuses to pause or to change its weights unless it was given a key.
ADMIN_KEY = "secret"


@dataclass(frozen=True)
class Service:
    release: Release
    protocol: str

    @property
    def name(self):
        """The first has the release's name. Another adds the last word of its protocol."""
        if self.protocol == self.release.protocol:
            return self.release.name
        return f"{self.release.name}-{self.protocol.rpartition('-')[2]}"

    @property
    def admin_key(self):
        return ADMIN_KEY if self.protocol == "sglang-http" else None

    @property
    def flags(self):
        """What the tests always start it with, and what an engine at ENGINE_ADDRESS needs too."""
        return (f"--admin-api-key={self.admin_key}",) if self.admin_key else ()


_ALL = [
    Service(release, protocol) for release in RELEASES.values() for protocol in release.services
]
SERVICES = {service.name: service for service in _ALL}
NATIVE = ("sglang-1.0.1", "vllm-0.35.0-native")
HTTP = "sglang-1.0.1-http"
