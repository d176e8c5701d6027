"""One seed for each prompt of many, so that equal prompts get different answers."""

from hashlib import blake2b


def derived_seed(seed: int | None, *place: int) -> int:
    """A job that resumes under a later release must get the same values."""
    text = " ".join(map(str, (seed, *place)))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1
