"""Brings a repo's model onto the disk, converting it if need be, and records it."""

from pathlib import Path

from slotwise.models import adapter, cache
from slotwise.models.adapter import PEFT_CONFIG, PEFT_WEIGHTS
from slotwise.models.cache import CONVERTED_QUANT, CONVERTER_VERSION, CacheEntry
from slotwise.models.header import check_model
from slotwise.models.hub import HubRepo
from slotwise.models.names import LATEST, HubName, Variant, choose_variant, variants_in
from slotwise.models.progress import Progress
from slotwise_protocol.errors import ErrorCode, SlotwiseError


def download(name: HubName, progress: Progress) -> Path:
    progress(f"Looking up {name.repo}", 0, 0)
    repo = HubRepo.look_up(name.repo)
    variants = variants_in(repo.files)
    variant = choose_variant(name, variants) if variants else None
    if not variant:
        _check_convertible(name, repo)
    label = variant.label if variant else CONVERTED_QUANT
    with cache.locked(cache.record_path(repo.name), progress):
        record = cache.read_record(repo.name)
        old = record.entries.get(label)
        if variant:
            entry = _download_gguf(repo, variant, old, progress)
        else:
            entry = _download_and_convert(repo, old, progress)
        check_model(entry.path)
        record.entries[label] = entry
        record.labels |= dict.fromkeys([name.tag, label.lower()], label)
        if len(variants) <= 1:
            record.labels[LATEST] = label
        cache.write_record(record)
    return entry.path


def download_adapter(name: HubName, progress: Progress) -> Path:
    """The PEFT folder in the hub's cache. One that is there is used without asking the hub."""
    files = PEFT_CONFIG, PEFT_WEIGHTS
    repo = HubRepo.in_cache(name.repo)
    if not (repo and repo.files.issuperset(files)):
        progress(f"Looking up {name.repo}", 0, 0)
        repo = HubRepo.look_up(name.repo)
    if name.tag != LATEST or not repo.files.issuperset(files):
        advice = "For a GGUF adapter, download the file and give its path"
        raise adapter.refusal(str(name), f"is no repo with {' and '.join(files)}. {advice}")
    paths = [repo.download(file, progress) for file in files]
    repo.keep("adapter")
    return paths[0].parent


def _check_convertible(name: HubName, repo: HubRepo) -> None:
    if adapter.is_peft(repo.files):
        raise adapter.not_a_model(repo.name, repo.download(PEFT_CONFIG))
    if not repo.files & {"model.safetensors", "model.safetensors.index.json"}:
        cause = "has neither a GGUF model nor safetensors. Look for a repo whose name ends in -GGUF"
    elif name.tag not in (LATEST, CONVERTED_QUANT.lower()):
        cause = (
            f"has no GGUF files, and slotwise converts only to {CONVERTED_QUANT}. Leave out "
            f":{name.tag.upper()}, or look for a repo whose name ends in -GGUF"
        )
    else:
        return
    raise SlotwiseError(ErrorCode.MODEL_NOT_FOUND, f"{repo.name} {cause}.")


def _download_gguf(
    repo: HubRepo, variant: Variant, old: CacheEntry | None, progress: Progress
) -> CacheEntry:
    _require(repo, variant.files)
    force = old is not None and old.on_disk and not _is_valid(old.path)
    paths = [repo.download(file, progress, force) for file in variant.files]
    repo.keep(variant.label)
    return CacheEntry(repo.revision, str(paths[0]))


def _download_and_convert(repo: HubRepo, old: CacheEntry | None, progress: Progress) -> CacheEntry:
    current = (repo.revision, CONVERTER_VERSION)
    if old and (old.revision, old.converter_version) == current and _is_valid(old.path):
        return old

    from slotwise.models.convert.source import Source, small_files
    from slotwise.models.convert.weights import weight_files
    from slotwise.models.convert.write import Conversion

    _require(repo, ("config.json",))
    small = [repo.download(file) for file in small_files(repo.files)]
    source = Source(small[0].parent, repo.name)
    conversion = Conversion.of(source)
    weights = tuple(weight_files(source))
    _require(repo, weights)
    for file in weights:
        repo.download(file, progress)
    repo.keep()
    target = cache.converted_path(source.folder, repo.name.partition("/")[2])
    if not _is_valid(target):
        target.unlink(missing_ok=True)
    conversion.write(target, progress)
    return CacheEntry(repo.revision, str(target.relative_to(cache.cache_root())), CONVERTER_VERSION)


def _require(repo: HubRepo, files: tuple[str, ...]) -> None:
    if missing := [file for file in files if file not in repo.files]:
        raise SlotwiseError(
            ErrorCode.BAD_MODEL,
            f"{repo.name} is incomplete: it lacks {missing[0]}. Choose another quant or repo.",
        )


def _is_valid(path: Path) -> bool:
    try:
        check_model(path)
    except SlotwiseError:
        return False
    return True
