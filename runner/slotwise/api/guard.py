"""Who may talk to the server. Any web page can post to loopback, so loopback is no proof."""

import hmac
import ipaddress
import re
import socket
from fnmatch import fnmatchcase

from aiohttp import web

from slotwise.api.dashboard import page
from slotwise.api.service import ServerConfig
from slotwise.request.openai import HttpError

_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?"
    r"|(app|file|tauri|vscode-webview|vscode-file)://.*"
)
_LOCAL_NAMES = ("localhost", "*.localhost", "*.local", "*.internal")
# Probes and a browser's address bar carry no key, and learn no more than whether the server is up.
_OPEN_PATHS = ("/", "/health", "/dashboard/", *page.FILES)


def is_loopback(host: str) -> bool:
    addresses = socket.getaddrinfo(host, None, flags=socket.AI_PASSIVE) if host else []
    return bool(addresses) and all(ipaddress.ip_address(a[4][0]).is_loopback for a in addresses)


class Guard:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._any_host = not config.allowed_hosts and not is_loopback(config.host)
        names = (*_LOCAL_NAMES, socket.gethostname(), *config.allowed_hosts)
        self._host_patterns = [name.lower() for name in names]

    def check(self, request: web.Request) -> None:
        if not self._any_host and not self._host_allowed(request.headers.get("Host", "localhost")):
            raise HttpError(403, "this Host is not allowed: see --allow-host")
        if "Origin" in request.headers and not self.origin_allowed(request.headers["Origin"]):
            raise HttpError(403, "this Origin is not allowed: see --allow-origin")
        is_open = request.path in _OPEN_PATHS or request.method == "OPTIONS"
        if not is_open and not self.authorized(request):
            ways = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise HttpError(401, f"a missing or wrong API key: send {ways}")

    def authorized(self, request: web.Request) -> bool:
        if self._config.api_key is None:
            return True
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        keys = [bearer] if scheme.lower() == "bearer" else []
        keys += request.headers.getall("x-api-key", [])
        wanted, *offered = (
            k.encode(errors="surrogateescape") for k in (self._config.api_key, *keys)
        )
        return any(hmac.compare_digest(key.strip(), wanted) for key in offered)

    def origin_allowed(self, origin: str) -> bool:
        return bool(_LOCAL_ORIGIN.fullmatch(origin)) or any(
            fnmatchcase(origin, pattern) for pattern in self._config.allowed_origins
        )

    def _host_allowed(self, host: str) -> bool:
        name = re.sub(r":\d*\Z", "", host).strip("[]").lower()
        try:
            return not ipaddress.ip_address(name).is_global
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self._host_patterns)


GUARD = web.AppKey("guard", Guard)
