"""Every way to serve from every release, by the name that its lists and recordings have."""

from dataclasses import dataclass

from engines.releases import RELEASES, Release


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


_ALL = [
    Service(release, protocol) for release in RELEASES.values() for protocol in release.services
]
SERVICES = {service.name: service for service in _ALL}
NATIVE = ("sglang-1.0.1", "vllm-0.35.0-native")
