"""An OpenAI-compatible server on loopback that sends whatever bytes a test gives it."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"
# In a script: send no more, and wait for the client to close its socket.
HANG = object()


def head(status=200, *headers):
    return "\r\n".join([f"HTTP/1.1 {status} X", "Connection: close", *headers, "", ""]).encode()


def event(body):
    return b"data: %b\n\n" % json.dumps(body, ensure_ascii=False).encode()


def piece(text, reason=None, index=0):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": reason}
    return event({"choices": [choice]})


def usage(tokens):
    return {"prompt_tokens": 7, "completion_tokens": tokens, "total_tokens": 7 + tokens}


def ending(tokens):
    return event({"choices": [], "usage": usage(tokens)}) + DONE


def plain(tokens, reason="length"):
    choice = {"index": 0, "message": {"content": "a" * tokens}, "finish_reason": reason}
    return json.dumps({"choices": [choice], "usage": usage(tokens)}).encode()


def whole(body):
    tokens = body["max_tokens"]
    if body["stream"]:
        return [head(), *[piece("a")] * tokens, piece("", "length"), ending(tokens)]
    return [head(), plain(tokens)]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(head() + b'{"data": [{"id": "mock"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        with suppress(ConnectionError):
            for data in self.server.script(body):
                if data is HANG:
                    with suppress(ConnectionError):
                        self.rfile.read()
                    self.server.client_left.set()
                else:
                    self.wfile.write(data)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def mock_server(script):
    """`script` turns a request's body into the pieces of the response."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script, server.bodies, server.client_left = script, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()
