"""Standard output, for a model's text."""

import io
import sys


def escape_output() -> None:
    """A model may say what the locale cannot."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
