"""The files behind an input: one file or a pattern of shards, here or on Hugging Face."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from slotwise.data.rows import data_error

STDIN = Path("-")
_HUB = "hf:"  # a Path keeps one slash of hf://
_WILDCARD = re.compile(r"[*?\[]")
_JOBS_OWN = (".journal", ".journal-wal", ".journal-shm", ".part")
_SHOWN_FILES = 3

Stamp = tuple[int, int, int]


def stamp_of(file: Path | int) -> Stamp:
    """It changes when the file is written or replaced."""
    found = os.stat(file)  # noqa: PTH116
    return found.st_ino, found.st_size, found.st_mtime_ns


def check_unchanged(path: Path, stamp: Stamp) -> None:
    if stamp_of(path) != stamp:
        raise data_error(f"{path} has changed meanwhile. Run the command again")


def name_of(source: Path) -> str:
    if source == STDIN:
        return "standard input"
    return str(source).replace("/", "//", 1) if _is_on_hub(source) else str(source)


def is_pattern(source: Path) -> bool:
    """A file that is really named `rows[1].csv` is no pattern."""
    return bool(_WILDCARD.search(str(source))) and not source.exists()


class Shard(NamedTuple):
    name: str
    fetch: Callable[[], Path]  # where it is on this machine, once it is downloaded


def shards(source: Path) -> list[Shard]:
    if _is_on_hub(source):
        return _hub_shards(source)
    return [Shard(str(path), partial(Path, path)) for path in local_files(source)]


def local_files(source: Path) -> list[Path]:
    if source == STDIN or _is_on_hub(source):
        return []
    if not is_pattern(source):
        return [source]
    found = glob.glob(str(source.expanduser()), recursive=True)  # noqa: PTH207
    paths = map(Path, sorted(set(found), key=_in_counting_order))
    if not (files := [path for path in paths if path.is_file() and path.suffix not in _JOBS_OWN]):
        raise data_error(f"no file matches {source}")
    return files


def would_match(source: Path, path: Path) -> bool:
    """Whether a pattern takes in this file, once it exists."""
    pattern, file = (Path(os.path.realpath(each.expanduser())).parts for each in (source, path))
    return is_pattern(source) and _matches(pattern, file)


def _is_on_hub(source: Path) -> bool:
    return source.parts[:1] == (_HUB,)


def _in_counting_order(name: str) -> tuple[list[str | int], str]:
    """part-2 comes before part-10, whatever the locale and the file system."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    same = parts[0] == pattern[0] or fnmatchcase(parts[0], pattern[0])
    return same and _matches(pattern[1:], parts[1:])


def _hub_shards(source: Path) -> list[Shard]:
    from huggingface_hub import HfApi

    from slotwise.hub_errors import LISTING_TIMEOUT_S, translating_errors

    if len(source.parts) < 4 or source.parts[1] != "datasets":
        raise data_error(f"{name_of(source)}: the form is hf://datasets/ORG/NAME[@REVISION]/FILE")
    _, _, org, name, *pattern = source.parts
    name, _, revision = name.partition("@")
    if revision == "refs" and pattern[:1] in (["convert"], ["pr"]):  # these have slashes
        revision, pattern = "/".join([revision, *pattern[:2]]), pattern[2:]
    repo, revision, files = f"{org}/{name}", unquote(revision) or "main", ["/".join(pattern)]
    if not pattern or is_pattern(source):
        with translating_errors(f"datasets/{repo}"):
            info = HfApi().dataset_info(repo, revision=revision, timeout=LISTING_TIMEOUT_S)
        listed = sorted((each.rfilename for each in info.siblings or []), key=_in_counting_order)
        # One commit for all shards, even if the data set changes while they download.
        revision = info.sha or revision
        if not (files := [file for file in listed if _matches(pattern, file.split("/"))]):
            data = [file for file in listed if not file.startswith((".", "README"))]
            some = ", ".join(data[:_SHOWN_FILES]) + ", ..." * (len(data) > _SHOWN_FILES)
            raise data_error(f"no file matches {name_of(source)}; {repo} has {some or 'no data'}")
    return [Shard(file, partial(_download, repo, revision, file)) for file in files]


def _download(repo: str, revision: str, file: str) -> Path:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RemoteEntryNotFoundError

    from slotwise.hub_errors import translating_errors

    with translating_errors(f"datasets/{repo}"), suppress(RemoteEntryNotFoundError):
        return Path(HfApi().hf_hub_download(repo, file, repo_type="dataset", revision=revision))
    raise data_error(f"{repo} has no file {file}; a folder's files are {file}/*")
