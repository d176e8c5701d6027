"""The manual's links lead somewhere, and it names every flag."""

import re
from pathlib import Path

import typer

from slotwise.cli.main import app

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them: a repeated heading gets -1, -2 and so on."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if (n := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}


def test_every_link_resolves():
    links = [
        (page, link)
        for page in [*MANUAL, ROOT / "CHANGELOG.md"]
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links
    assert not broken


def test_every_flag_is_in_the_manual():
    root = typer.main.get_command(app)
    flags = {
        flag
        for command in [root, *root.commands.values()]
        for parameter in command.params
        for flag in [*parameter.opts, *parameter.secondary_opts]
        if flag.startswith("-")
    }
    named = {flag for page in MANUAL for flag in re.findall(r"(?<![\w-])-[\w-]+", page.read_text())}
    assert flags
    assert not flags - named
