"""slotwise list"""


def list_models() -> None:
    """List the models on this machine: those pulled, and those in Ollama's store."""
    from rich.filesize import decimal

    from slotwise.cli.table import print_table
    from slotwise.models.installed import installed

    rows = (
        (m.name, m.source, decimal(m.size_bytes), f"{m.modified.astimezone():%Y-%m-%d %H:%M}")
        for m in installed()
    )
    print_table(("NAME", "SOURCE", "SIZE", "MODIFIED"), rows)
