"""Brings a repo's model onto the disk, converting it if need be, and records it."""

import re
from pathlib import Path

from slotwise.models import cache
from slotwise.models.cache import CONVERTED_QUANT, CONVERTER_VERSION, CacheEntry
from slotwise.models.header import check_model
from slotwise.models.hub import HubRepo
from slotwise.models.names import LATEST, HubName, Variant, choose_variant, variants_in
from slotwise.models.progress import Progress
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# All that the converter reads besides weights. With these it can refuse a model early.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# Of a step of sentence-transformers, such as 1_Pooling.
_MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json")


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


def _check_convertible(name: HubName, repo: HubRepo) -> None:
    if "adapter_config.json" in repo.files and "config.json" not in repo.files:
        cause = "is an adapter, not a model. Use a repo that has it merged into its base"
    elif not repo.files & {"model.safetensors", "model.safetensors.index.json"}:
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
    return CacheEntry(repo.revision, str(paths[0]))


def _download_and_convert(repo: HubRepo, old: CacheEntry | None, progress: Progress) -> CacheEntry:
    current = (repo.revision, CONVERTER_VERSION)
    if old and (old.revision, old.converter_version) == current and _is_valid(old.path):
        return old

    from slotwise.models.convert.source import Source
    from slotwise.models.convert.weights import INDEX, SINGLE, weight_files
    from slotwise.models.convert.write import Conversion

    _require(repo, ("config.json",))
    wanted = _SMALL_FILES if SINGLE in repo.files else (*_SMALL_FILES, INDEX)
    wanted += tuple(filter(_MODULE_CONFIG.fullmatch, sorted(repo.files)))
    small = [repo.download(file) for file in wanted if file in repo.files]
    source = Source(small[0].parent, repo.name)
    conversion = Conversion.of(source)
    weights = tuple(weight_files(source))
    _require(repo, weights)
    for file in weights:
        repo.download(file, progress)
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
