"""Finds a request's route, and decides from its head alone whether it may go there."""

from collections.abc import Iterable, Mapping

from ..front_end.access import Access
from ..worker.errors import quote
from ..worker.hosts import LOOPBACK
from .errors import Refusal
from .route import Audience, Route
from .unserved import why_missing


class Gate:
    """A fixed table of routes, and the rules of access. Its methods raise `Refusal`."""

    def __init__(
        self, routes: Iterable[Route], access: Access, *, has_admin: bool, host: str, is_local: bool
    ) -> None:
        """`host` is the server's `--host`. With `is_local`, only this machine reaches it."""
        self._access, self._has_admin = access, has_admin
        self._host, self._is_local = host, is_local
        self._routes: dict[str, dict[str, Route]] = {}
        for route in routes:
            by_method = self._routes.setdefault(route.path, {})
            assert by_method.keys().isdisjoint(route.methods), f"{route.path} is listed twice"
            by_method |= dict.fromkeys(route.methods, route)
        self._patterns = [path for path in self._routes if path.endswith("}")]

    def admit(
        self, method: str, path: str, headers: Mapping[str, str], called_address: str
    ) -> tuple[Route, dict[str, str]]:
        """Return the route and the values in its path. `headers` must ignore a name's case."""
        # Loopback leads to a server on 0.0.0.0 too. Other programs may call that one by any name.
        is_browser = "Origin" in headers or "Sec-Fetch-Site" in headers
        if self._is_local or (is_browser and called_address.removeprefix("::ffff:") in LOOPBACK):
            _refuse_web_pages(headers, self._host)
        by_method, path_values = self._find(path)
        route = by_method.get(method) or next(iter(by_method.values()), None)
        audience = route.audience if route else Audience.CALLERS
        if audience is not Audience.ANYONE and self._access.missing_key(
            headers.get("Authorization", ""), changes_server=audience is not Audience.CALLERS
        ):
            raise Refusal(401, {"error": "Unauthorized"}, {"WWW-Authenticate": "Bearer"})
        if route is None:
            raise Refusal(404, {"detail": why_missing(path)})
        if audience is Audience.ADMINS and not self._has_admin:
            raise _forbidden(f"{route.path} is served only with --enable-admin")
        if method not in by_method:
            raise Refusal(405, {"detail": "Method Not Allowed"}, {"Allow": ", ".join(by_method)})
        return route, path_values

    def _find(self, path: str) -> tuple[Mapping[str, Route], dict[str, str]]:
        for pattern in self._patterns:
            start, _, name = pattern.removesuffix("}").partition("{")
            if path.startswith(start) and path != start:
                return self._routes[pattern], {name: path.removeprefix(start)}
        return self._routes.get(path) or self._routes.get(path.removesuffix("/"), {}), {}


def _refuse_web_pages(headers: Mapping[str, str], own_name: str) -> None:
    """A browser on this machine would send any page's requests here, but it tells on the page.

    A page whose name has come to resolve to this machine shows in Host, and a form or a script in
    Origin. An image or a link shows only in Sec-Fetch-Site, and some routes act on a GET.
    """
    host = headers.get("Host", own_name).lower()
    name, colon, port = host.rpartition(":")
    name = name if colon and port.isdigit() else host
    if name != own_name.lower() and name not in LOOPBACK:
        raise _forbidden(f"Host: {quote(host)} is not a loopback address, but the call came to one")
    origin = headers.get("Origin")
    if origin is not None and origin.partition("://")[2].lower() != host:
        raise _forbidden(f"Origin: a web page at {quote(origin)} may not call a loopback server")
    if headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        raise _forbidden("Sec-Fetch-Site: a web page may not call a loopback server")


def _forbidden(message: str) -> Refusal:
    return Refusal(403, {"error": message})
