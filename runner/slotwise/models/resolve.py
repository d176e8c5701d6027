"""From what a user calls a model to a checked GGUF file. Everything here blocks."""

from pathlib import Path

from slotwise.models import cache, ollama
from slotwise.models.child import Convert, Download, run_in_child
from slotwise.models.header import check_model
from slotwise.models.installed import Installed, find, find_in_ollama
from slotwise.models.names import parse_hub_name, variants_in
from slotwise.models.progress import Progress, no_progress
from slotwise_protocol.errors import ErrorCode, SlotwiseError


def resolve(name: str, progress: Progress | None = None, *, refresh: bool = False) -> Path:
    """Takes a path, a Hugging Face name or an Ollama name; gives the file, or its first shard.

    A model that is on disk is used without asking the hub, unless `refresh` is set.
    """
    if path := _local(name, progress or no_progress):
        return check_model(path).paths[0]
    hub_name = parse_hub_name(name)
    # Ollama's user/model names look like repos, and are Ollama's to refresh.
    if refresh and hub_name and (hub_name.has_host or not find_in_ollama(name)):
        return pull(name, progress).path
    if model := find(name):
        return _checked(model)
    if hub_name:
        return pull(name, progress).path
    known = ", ".join(list(ollama.manifests())[:10])
    raise SlotwiseError(
        ErrorCode.MODEL_NOT_FOUND,
        f"There is no model {name!r}. Give a .gguf file, a Hugging Face repo as org/repo[:quant], "
        f"or a model that Ollama has pulled{f' ({known})' if known else ''}.",
    )


def pull(name: str, progress: Progress | None = None) -> Installed:
    """Fetches the newest revision of a Hugging Face model. Never reads `name` as a path."""
    hub_name = parse_hub_name(name)
    if not hub_name:
        raise SlotwiseError(
            ErrorCode.MODEL_NOT_FOUND,
            f"{name[:200]!r} is not a Hugging Face name. Write it as hf.co/org/repo[:quant]; "
            "for a model in Ollama's library, run `ollama pull`.",
        )
    run_in_child(Download(hub_name), progress or no_progress)
    if model := find(name):
        return model
    raise SlotwiseError(ErrorCode.MODEL_NOT_FOUND, f"{name} was removed meanwhile. Pull it again.")


def _checked(model: Installed) -> Path:
    try:
        return check_model(model.path).paths[0]
    except SlotwiseError as error:
        tool = "ollama" if model.source == "ollama" else "slotwise"
        raise SlotwiseError(error.code, f"{error} (`{tool} pull {model.name}`)") from None


def _local(name: str, progress: Progress) -> Path | None:
    hub_name = parse_hub_name(name)
    if not name or (hub_name and hub_name.has_host):
        return None
    must_be_path = name.startswith(("/", ".", "~")) or (name.endswith(".gguf") and ":" not in name)
    try:
        # Not resolve(): shards are found by name, and the hub's cache links names to blobs.
        path = Path(name).expanduser().absolute()
        if path.is_file():
            return path
        if path.is_dir() and (model := _in_folder(path, progress)):
            return model
        cause = "holds no GGUF or safetensors model" if path.is_dir() else "is not a file"
    except (OSError, RuntimeError) as error:  # RuntimeError: an unknown ~user.
        cause = f"cannot be opened ({error})"
    if must_be_path:
        raise SlotwiseError(ErrorCode.MODEL_NOT_FOUND, f"{name} {cause}. Check the path.")
    return None


def _in_folder(folder: Path, progress: Progress) -> Path | None:
    files = [file.name for file in folder.iterdir()]
    models = [variant.files[0] for variant in variants_in(files)]
    if len(models) > 1:
        raise SlotwiseError(
            ErrorCode.MODEL_NOT_FOUND,
            f"{folder} holds several models. Give the path of one: {', '.join(models)}.",
        )
    if models:
        return folder / models[0]
    if not any(file.endswith(".safetensors") for file in files):
        return None
    target = cache.converted_path(folder, folder.resolve().name)
    return target if target.is_file() else run_in_child(Convert(str(folder), str(target)), progress)
