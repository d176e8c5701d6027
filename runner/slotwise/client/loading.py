"""A caller's loading flags or keywords as `Settings`."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from slotwise.settings import Settings


def read_settings(given: Mapping[str, Any]) -> Settings:
    """Checks them, and reads the file that `chat_template` names."""
    paths = {
        key: os.fspath(value) for key, value in given.items() if isinstance(value, os.PathLike)
    }
    settings = Settings.checked(**{**given, **paths})
    if settings.chat_template is None:
        return settings
    from slotwise.text.template_file import read_template  # Only this needs Jinja.

    return replace(settings, chat_template=read_template(settings.chat_template))
