"""Text that reads like a town's newsletter, drawn from a seed."""

from random import Random

_WHO = (
    "the harbour master|a retired teacher|our night nurse|the new baker|an old surveyor|"
    "the ferry crew|a visiting chemist|the town clerk|her younger brother|the head gardener|"
    "a careful driver|the school choir|one of the farmers|the museum guide|a local printer"
)
_DID = (
    "repaired|measured|painted|inspected|described|borrowed|sold|photographed|cleaned|"
    "asked about|wrote about|paid for|looked after|argued over|carried away"
)
_WHAT = (
    "the wooden bridge|a box of letters|the water pump|two copper kettles|the station clock|"
    "a map of the coast|the winter stores|an empty cottage|the signal lamp|a row of beehives|"
    "the broken gate|three sacks of flour|a small blue boat|the library roof|some rare seeds"
)
_WHEN = (
    "before sunrise|after the storm|last spring|on market day|during the long frost|"
    "at low tide|late on Friday|in the first week of June|while the road was closed|years ago"
)
_WHY = (
    "because nobody else would|although the price had doubled|so that the work could go on|"
    "but the council was not told|and the neighbours came to watch|as the rules require|"
    "since more rain was expected|which took most of the day|and then went home for supper"
)
_PHRASES = [phrases.split("|") for phrases in (_WHO, _DID, _WHAT, _WHEN, _WHY)]
_FORMS = ("{0} {1} {2} {3}.", "{3}, {0} {1} {2}, {4}.", "{0} {1} {2}, {4}.", "who {1} {2} {3}?")


def prose(rng: Random, length: int) -> str:
    """Exactly `length` characters."""
    text = ""
    while len(text) < length:
        sentence = rng.choice(_FORMS).format(*map(rng.choice, _PHRASES))
        text += f"{sentence[0].upper()}{sentence[1:]} "
    return text[:length]
