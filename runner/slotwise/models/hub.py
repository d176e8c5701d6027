"""The Hugging Face client, with its progress and its failures translated."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors

from slotwise.models.progress import Progress
from slotwise_protocol.errors import ErrorCode, SlotwiseError

LISTING_TIMEOUT_S = 30
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class HubRepo:
    name: str
    revision: str
    files: frozenset[str]

    @classmethod
    def look_up(cls, name: str) -> "HubRepo":
        # Not the tree API, which some mirrors lack.
        with _translating_errors(name):
            info = HfApi().model_info(name, timeout=LISTING_TIMEOUT_S)
        files = frozenset(sibling.rfilename for sibling in info.siblings or [])
        # The hub's own spelling, so that a name in another case shares its downloads.
        name = info.id if info.id.lower() == name.lower() else name
        return cls(name, info.sha or "main", files)

    def download(self, file: str, progress: Progress | None = None, force: bool = False) -> Path:
        with _translating_errors(self.name):
            path = HfApi().hf_hub_download(
                self.name,
                file,
                revision=self.revision,
                force_download=force,
                tqdm_class=_bar(f"Downloading {Path(file).name}", progress),
            )
        return Path(path).absolute()


def _bar(what: str, progress: Progress | None) -> Any:
    class Bar:
        """As much of tqdm as the client uses."""

        def __init__(self, total: int | None = None, initial: int = 0, **_: object) -> None:
            self.total, self.n = total, initial
            self.format_dict: dict[str, object] = {}
            self.update(0)

        def __enter__(self) -> "Bar":
            return self

        def update(self, count: int) -> None:
            self.n += count
            if progress:
                progress(what, self.n, self.total or 0)

        def ignore(self, *_: object, **__: object) -> None:
            pass

        # With update_transfer present, Xet reports to this bar alone instead of making two.
        __exit__ = close = refresh = ignore
        set_postfix_str = update_transfer = set_transfer_postfix_str = ignore

    return Bar


@contextmanager
def _translating_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        cause = f"{repo} is gated. Accept its terms at https://hf.co/{repo}, then {_LOG_IN}."
    except errors.RepositoryNotFoundError:
        cause = f"Hugging Face has no repo {repo}. Check the name; if it is private, {_LOG_IN}."
    except errors.OfflineModeIsEnabled:
        cause = f"{repo} cannot be fetched while HF_HUB_OFFLINE is set. Unset it."
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = f"check the name, then {_LOG_IN}" if 400 < status < 405 else "try again later"
        cause = f"Hugging Face answered {status} for {repo}: {advice}."
    except Exception as error:  # The client does not wrap the errors of HTTP and Xet.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # This machine's disk, not the hub.
        detail = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        cause = f"{repo} could not be fetched: {detail}. Check the connection and try again."
    else:
        return
    raise SlotwiseError(ErrorCode.MODEL_NOT_FOUND, cause) from None
