"""python reference_encoder.py JOB LAPS: times sentence-transformers on the embedding race.

It runs in an environment of its own, so it imports nothing of ours. Both files are JSON.
"""

import json
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import torch  # type: ignore[import-not-found]
from sentence_transformers import (  # type: ignore[import-not-found]
    CrossEncoder,
    SentenceTransformer,
)


def laps(job: dict[str, Any]) -> list[tuple[str, float, Any]]:
    torch.set_num_threads(job["threads"])
    embedder = SentenceTransformer(job["embedder"], device="cpu")
    # The head's own score, as the servers give it.
    reranker = CrossEncoder(job["reranker"], device="cpu", activation_fn=torch.nn.Identity())
    found = []
    for name, reranks, groups in job["workloads"] * job["repeats"]:
        # All in one call, which lets it sort them by length.
        inputs = [(query, text) if reranks else text for texts, query in groups for text in texts]
        run = reranker.predict if reranks else embedder.encode
        run(inputs[:4])
        began = perf_counter()
        outputs = run(inputs)
        found.append((name, len(inputs) / (perf_counter() - began), outputs.tolist()))
    return found


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(json.dumps(laps(json.loads(source.read_bytes()))))
