"""The page's files. They hold no data, so they need no key."""

from importlib.resources import files

from aiohttp import web

# Each path's file and type.
FILES = {
    "/dashboard": ("index.html", "text/html"),
    "/dashboard/style.css": ("style.css", "text/css"),
    "/dashboard/icon.svg": ("icon.svg", "image/svg+xml"),
    "/dashboard/words.js": ("words.js", "text/javascript"),
    "/dashboard/view.js": ("view.js", "text/javascript"),
    "/dashboard/poll.js": ("poll.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def file_route(path: str) -> web.RouteDef:
    name, kind = FILES[path]
    # Read once, so that an upgrade under a live server cannot part the page from its state.
    body = (files(__package__) / "static" / name).read_bytes()

    async def send(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    return web.get(path, send)
