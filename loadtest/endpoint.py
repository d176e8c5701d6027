"""Where an OpenAI-compatible server is, and small calls to it."""

from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import msgspec

NETWORK_ERRORS = (OSError, HTTPException)


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)

    def connection(self, timeout_s: float) -> HTTPConnection:
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise ValueError(f"expected a URL such as http://127.0.0.1:11434, not {self.url!r}")
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        return kind(parts.netloc, timeout=timeout_s)

    def send(self, connection: HTTPConnection, path: str, body: object = None) -> None:
        root = urlsplit(self.url).path.rstrip("/").removesuffix("/v1")
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        data = None if body is None else msgspec.json.encode(body)
        connection.request("POST" if data else "GET", root + path, data, headers)

    def fetch(self, path: str, body: object = None, timeout_s: float = 30) -> bytes:
        """The body under any status, on a new connection."""
        with closing(self.connection(timeout_s)) as connection:
            self.send(connection, path, body)
            return connection.getresponse().read()

    def json(self, path: str, body: object = None) -> Any:
        return msgspec.json.decode(self.fetch(path, body))
