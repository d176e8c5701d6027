"""slotwise run"""

import sys
from contextlib import closing
from typing import Annotated

import typer

from slotwise.cli.flags import GenerationFlags, Loading, ModelName, bad_flag, with_groups


@with_groups
def run(
    *,
    model: ModelName,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="Without it: piped input, or else a chat."),
    ] = None,
    generation: GenerationFlags,
    loading: Loading,
) -> None:
    """Stream one answer, or chat in the terminal."""
    from slotwise.cli.conversation import Conversation
    from slotwise.cli.pull import fetch
    from slotwise.client.host import LoopThread
    from slotwise.client.opening import model_defaults

    settings = loading.settings(replicas=1)
    chatting = prompt is None and sys.stdin.isatty()
    defaults = model_defaults(model, settings)
    options = generation.options({"shift": True, "truncate": chatting, **defaults.options})
    if prompt is None and not chatting:
        prompt = sys.stdin.buffer.read().decode("utf-8-sig")
    if prompt is not None and not prompt.strip():
        raise bad_flag("PROMPT", "it is empty")
    with closing(LoopThread(fetch(model), settings, use_uvloop=True, defaults=defaults)) as host:
        conversation = Conversation(host, options, generation)
        if prompt is None:
            conversation.chat()
        else:
            conversation.ask(prompt)
