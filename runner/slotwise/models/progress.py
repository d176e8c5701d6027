"""How slow work reports on itself."""

from collections.abc import Callable

# What is being done, bytes done, bytes in all (0 when unknown). Raising from it stops the work.
Progress = Callable[[str, int, int], None]


def no_progress(what: str, done_bytes: int, total_bytes: int) -> None:
    pass
