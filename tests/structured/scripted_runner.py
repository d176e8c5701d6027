"""The real runner, whose model wants to say a script. Grammars still have the last word.

A request's `cache_salt` names the script's file. The runner aborts once at each of its `crashes`.
"""

import os
import pickle
import resource
from functools import cache
from pathlib import Path

from slotwise.engine.__main__ import load_backend, run


@cache
def script(path):
    return pickle.loads(Path(path).read_bytes())


class ScriptedSampler:
    def __init__(self, real):
        self.real = real

    def sample(self, logits, rows):
        for line, row in zip(logits, rows, strict=True):
            if path := row.options.cache_salt:
                words, crashes, spellings = script(path)
                said = sum(len(spellings[token]) for token in row.output)
                if said in crashes and not (mark := Path(f"{path}.{said}")).exists():
                    mark.touch()
                    os.abort()
                for token, spelling in enumerate(spellings):
                    if words.startswith(spelling, said):
                        line[token] += 1000 * len(spelling)
        return self.real.sample(logits, rows)


def load(*arguments):
    backend = load_backend(*arguments)
    backend.sampler = ScriptedSampler(backend.sampler)
    return backend


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    run(load)
