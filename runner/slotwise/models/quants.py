"""Chooses one model among a repo's GGUF files, by their names."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from slotwise.models.names import LATEST, HubName
from slotwise.models.shards import shard_names, unsplit_stem
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# Four bits first, as Ollama and llama.cpp do; then upwards, as fewer bits cost much quality.
PREFERRED = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4", "MXFP4_MOE"),
    *("Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "BF16", "F16", "FP16", "F32", "FP32"),
)

_QUANT = re.compile(
    r"(?<![A-Z0-9])"
    r"(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X{0,2}[SML]))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
_COMPANION = re.compile(r"mmproj|projector|(^|/)mtp-", re.IGNORECASE)


@dataclass(frozen=True)
class Offer:
    label: str  # The quant; the file's name where the quant alone would be ambiguous.
    quant: str
    files: tuple[str, ...]


def offers_in(files: Collection[str]) -> list[Offer]:
    models: dict[str, str] = {}
    # Longest first: of a model published both split and whole, the whole file wins.
    for file in sorted(files, key=len, reverse=True):
        is_imatrix = "imatrix" in file.lower() and not _quant(file)
        if file.endswith(".gguf") and not _COMPANION.search(file) and not is_imatrix:
            models[unsplit_stem(file)] = file
    uses = Counter(map(_quant, models))
    return [
        Offer(quant if quant and uses[quant] == 1 else stem, quant, tuple(shard_names(file)))
        for stem, file in sorted(models.items())
        for quant in [_quant(stem)]
    ]


def choose(name: HubName, offers: list[Offer]) -> Offer:
    matches = _defaults(offers) if name.tag == LATEST else _named(name.tag, offers)
    if len(matches) == 1:
        return matches[0]
    cause = "holds several models" if matches else f"has no quant {name.tag.upper()}"
    labels = [offer.label for offer in matches or offers]
    raise SlotwiseError(
        ErrorCode.MODEL_NOT_FOUND,
        f"{name.repo} {cause}. Add one of these, as in {name.repo}:{labels[0]}: "
        f"{', '.join(labels)}.",
    )


def _defaults(offers: list[Offer]) -> list[Offer]:
    for quant in PREFERRED:
        if matches := _named(quant.lower(), offers):
            return matches
    return offers


def _named(tag: str, offers: list[Offer]) -> list[Offer]:
    stem = unsplit_stem(tag)
    return (
        [o for o in offers if stem in (o.quant.lower(), unsplit_stem(o.files[0]).lower())]
        or [o for o in offers if unsplit_stem(o.files[0]).lower().endswith(f"/{stem}")]
        or [o for o in offers if o.quant.lower() == f"ud-{tag}"]
    )


def _quant(file: str) -> str:
    found: list[str] = _QUANT.findall(file.upper())
    return found[-1] if found else ""
