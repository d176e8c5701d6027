"""The `slotwise` command. Commands import what is slow when they run, so that --help is quick."""

import os
import signal
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from slotwise.cli import status
from slotwise.cli.batch import batch
from slotwise.cli.completion import use_own_zsh_script
from slotwise.cli.list import list_models
from slotwise.cli.plan import plan
from slotwise.cli.ps import ps
from slotwise.cli.pull import pull
from slotwise.cli.run import run
from slotwise.cli.runner import runner
from slotwise.cli.serve import serve
from slotwise_protocol.errors import SlotwiseError

_CLEAN_UP_S = 10

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (batch, serve, run, plan, pull, ps, runner):
    app.command()(command)
app.command("list")(list_models)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("slotwise", version("slotwise"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Run GGUF models for hundreds of requests at once, with no slot tuning."""


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    use_own_zsh_script()
    try:
        app(prog_name="slotwise")
    except KeyboardInterrupt:
        _leave(status.INTERRUPTED)
    except SystemExit as leaving:
        if leaving.code in (status.INTERRUPTED, status.TERMINATED):
            _leave(int(leaving.code))
        raise
    except Exception as error:
        if os.environ.get("SLOTWISE_DEBUG"):
            raise
        print(f"slotwise: {_explain(error)}", file=sys.stderr)
        sys.exit(status.STOPPED)


def _terminate(*_: object) -> NoReturn:
    # The exception can land where it is swallowed, as in a finalizer, or leave a lock held.
    signal.signal(signal.SIGALRM, lambda *_: _leave(status.TERMINATED))
    signal.alarm(_CLEAN_UP_S)
    sys.exit(status.TERMINATED)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, SlotwiseError | OSError):
        return str(error)
    if isinstance(error, UnicodeError):
        return f"the text is not valid {getattr(error, 'encoding', 'Unicode')}: {error}"
    return f"internal error: {error!r}; SLOTWISE_DEBUG=1 shows where"


def _leave(code: int) -> NoReturn:
    """Exits without waiting for threads, such as a download's."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)
