"""Sets of hosts, such as those that a decode worker may connect to."""

import ipaddress
import re
from collections.abc import Sequence

from ..config import StartupError

_LOOPBACK = ("127.0.0.0/8", "::1", "localhost")
_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]*[a-z0-9_])?")


class Hosts:
    """A fixed set of names and networks. Names match as written, and are never looked up."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in [part.strip() for each in entries for part in each.split(",")] or _LOOPBACK:
            try:
                self._networks.append(ipaddress.ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                if not _NAME.fullmatch(entry.lower()):
                    problem = "is not a host name, an address or a network"
                    raise StartupError(f"--disaggregation-peers {entry!r} {problem}") from None
                self._names.add(entry.lower())

    def __contains__(self, host: str) -> bool:
        try:
            address = ipaddress.ip_address(host.strip("[]"))
        except ValueError:
            return host.lower() in self._names
        return "%" not in host and any(address in network for network in self._networks)


LOOPBACK = Hosts(())


def join_address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
