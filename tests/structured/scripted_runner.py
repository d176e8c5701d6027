"""The real runner, whose model wants to say a script. Grammars still have the last word.

A request's `cache_salt` names the script's file. The runner aborts once at each of its `crashes`.
"""

import os
import pickle
import resource
import runpy
from functools import cache
from pathlib import Path


@cache
def script(path):
    return pickle.loads(Path(path).read_bytes())


def plant():
    from slotwise.engine.sampling import Sampler

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sample = Sampler.sample

    def scripted(self, logits, rows):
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
        return sample(self, logits, rows)

    Sampler.sample = scripted


if __name__ == "__main__":
    plant()
    runpy.run_module("slotwise.engine", run_name="__main__")
