"""Which Host and Origin headers the server answers.

A web page can point its own DNS name at this machine (DNS rebinding). The browser then lets the page read the
server's replies, but still sends the page's name as the Host, which is how such a request is recognised.
"""

import ipaddress
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from eagle.serving.protocol import ApiError

LOOPBACK_NAMES = ("localhost", "*.localhost")
DOCKER_HOST_NAME = "host.docker.internal"  # how a container reaches its host's loopback
PRIVATE_NAMES = ("*.local", "*.internal", "*.home.arpa")  # reserved, so no web site can register one


class HostPolicy:
    """The names under which a server that listens on `address` may be asked. `allowed_hosts` may contain `*`."""

    def __init__(self, address: str, allowed_hosts: Sequence[str], has_key: bool) -> None:
        self._on_network = not _is_loopback(address)
        self._allowed = [name.lower().removesuffix(".") for name in allowed_hosts]
        # Another site's page does not know the key, so a server that has one is safe under any name.
        self._enforced = bool(allowed_hosts) or not has_key

    def check(self, host: str | None, origin: str | None) -> None:
        """Raise a 403 if these headers may come from another site's page. Browsers never leave Host out."""
        if not self._enforced:
            return
        if host is not None and not self._allows_host(host):
            raise _refusal("Host", host)
        if origin is not None and not self._allows_origin(origin, host):
            raise _refusal("Origin", origin)

    def _allows_host(self, host: str) -> bool:
        name = _host_name(host)
        if not name:
            return False
        if _ip_address(name) is not None:  # no DNS was involved
            return True
        if _matches(name, [*LOOPBACK_NAMES, DOCKER_HOST_NAME, *self._allowed]):
            return True
        # A neighbour on the network can claim a local name. That gains it nothing only if it can connect anyway.
        is_local_name = "." not in name or _matches(name, [*PRIVATE_NAMES, socket.gethostname().lower()])
        return self._on_network and is_local_name

    def _allows_origin(self, origin: str, host: str | None) -> bool:
        scheme, separator, authority = origin.lower().partition("://")
        if not separator:  # "null", which any site can send from a sandboxed frame
            return False
        if scheme not in ("http", "https"):  # an installed app or browser extension, not a web page
            return True
        if host is not None and authority == host.lower():  # the server's own page
            return True
        name = _host_name(authority)
        return _is_loopback(name) or _matches(name, [*LOOPBACK_NAMES, *self._allowed])


def _refusal(header: str, value: str) -> ApiError:
    message = (
        f"the {header} header {value[:200]!r} names another site; "
        "if the name is yours, such as a proxy's, start the server with allowed_hosts=[NAME]"
    )
    return ApiError(403, message, code="host_not_allowed")


def _host_name(authority: str) -> str:
    """The lower-case name or address in `name[:port]`, or an empty string if it is malformed."""
    try:
        name = urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""
    return name.removesuffix(".")


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _ip_address(name)
    return address is not None and address.is_loopback


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
