"""python openvino_server.py MODEL THREADS BLOCKS paced|eager [BOS]: OpenVINO GenAI over HTTP.

It answers only what the race sends. It runs in OpenVINO's own environment, so it imports nothing
of ours.

`step` holds the GIL, so a thread or an event loop would take several steps to admit one request.
One loop does it all instead: admit waiting requests, step, and write the new tokens.

OpenVINO looks for a cached prefix only when a request is added, so requests that are added
together each compute the prefix that they share. `eager` adds every request as it comes, as a
plain server would. `paced` holds a request back until the one before it has been prefilled.
"""

import json
import select
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from http.client import parse_headers
from itertools import count
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
_BACKLOG = 1024
_RENAMED = {
    "max_tokens": "max_new_tokens",
    "seed": "rng_seed",
    "repeat_penalty": "repetition_penalty",
}
_UNUSED = ("prompt", "stream", "stream_options")


@dataclass
class OpenVinoStream:
    client: socket.socket
    handle: Any
    prompt_tokens: int
    completion_tokens: int = 0

    def send_new_tokens(self, pieces: list[str]) -> bool:
        """Tells whether there are more to come."""
        while self.handle.can_read():
            for output in self.handle.read().values():
                self.completion_tokens += len(output.generated_ids)
                text = "".join(pieces[token] for token in output.generated_ids)
                self._send(choices=[{"index": 0, "text": text}])
        if self.handle.get_status() == genai.GenerationStatus.RUNNING:
            return True
        # The client checks the count, so an answer that OpenVINO dropped disqualifies the run.
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        self._send(choices=[{"index": 0, "finish_reason": "length"}], usage=usage)
        self.client.sendall(b"data: [DONE]\n\n")
        self.client.close()
        return False

    def _send(self, **event: object) -> None:
        self.client.sendall(b"data: %b\n\n" % json.dumps(event).encode())


def admit(client: socket.socket, pipeline: Any, request_id: int, bos: list[int]) -> OpenVinoStream:
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    with client.makefile("rb") as request:
        request.readline()
        body = json.loads(request.read(int(parse_headers(request)["Content-Length"])))
    fields = {_RENAMED.get(name, name): body[name] for name in body if name not in _UNUSED}
    config = genai.GenerationConfig(do_sample=body["temperature"] > 0, **fields)
    # The tokenizer that OpenVINO makes from a GGUF adds no BOS, even if the file asks for one.
    ids = pipeline.get_tokenizer().encode(body["prompt"], add_special_tokens=False).input_ids
    tokens = openvino.Tensor(np.array([[*bos, *ids.data[0]]], np.int64))
    client.sendall(_HEAD)
    return OpenVinoStream(client, pipeline.add_request(request_id, tokens, config), tokens.size)


def serve(model: str, threads: int, blocks: int, paced: bool, bos: list[int]) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.num_kv_blocks = blocks
    properties = {"INFERENCE_NUM_THREADS": threads}
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
    tokenizer = pipeline.get_tokenizer()
    # Decoded ahead, so that the race charges OpenVINO nothing for turning tokens into text.
    vocabulary = [[token] for token in range(len(tokenizer.get_vocab()))]
    pieces = tokenizer.decode(vocabulary, skip_special_tokens=False)
    streams: list[OpenVinoStream] = []
    request_ids = count()
    with socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG) as listener:
        print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        while True:
            while not streams or select.select([listener], [], [], 0)[0]:
                if paced and streams and not streams[-1].completion_tokens:
                    break
                streams.append(admit(listener.accept()[0], pipeline, next(request_ids), bos))
            pipeline.step()
            streams = [stream for stream in streams if stream.send_new_tokens(pieces)]


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        path, threads, blocks, policy, *bos = sys.argv[1:]
        serve(path, int(threads), int(blocks), policy == "paced", list(map(int, bos)))
