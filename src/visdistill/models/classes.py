"""Matching the classes of one model or data set to another's, by name."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache

from visdistill.errors import UserError, suggest

# The same things under the names of VOC, COCO, Cityscapes and CamVid.
_SYNONYMS = (
    {"person", "pedestrian", "people"},
    {"aeroplane", "airplane"},
    {"motorbike", "motorcycle"},
    {"sofa", "couch"},
    {"tvmonitor", "tv"},
    {"sidewalk", "pavement"},
    {"rider", "bicyclist", "cyclist"},
)


@cache
def _imagenet(subset: str) -> dict[str, str]:
    from timm.data import ImageNetInfo

    lemmas = ImageNetInfo(subset).label_descriptions(as_dict=True)
    counts = Counter(lemmas.values())
    # Class names must differ, and two classes are plain "crane".
    return {key: name if counts[name] == 1 else f"{name}, {key}" for key, name in lemmas.items()}


def imagenet_classes(subset: str = "imagenet-1k") -> list[str]:
    """Each class as its comma-separated lemmas."""
    return list(_imagenet(subset).values())


def match_classes(
    wanted: list[str], offered: list[str], renames: Mapping[str, str | list[str]] | None = None
) -> list[list[int]]:
    """For each wanted class, the indices of the offered classes that mean it; none if in doubt.

    The user's `renames` come first, then the closest kind of agreement. No offered class serves two.
    """
    if wanted == offered and not renames:
        return [[index] for index in range(len(wanted))]
    matches = _renamed(wanted, offered, renames or {})
    free = [position for position in range(len(wanted)) if position not in matches]
    taken = {index for indices in matches.values() for index in indices}
    for position, index in _pairs(wanted, offered, free, taken).items():
        matches[position] = [index]
    return [matches.get(position, []) for position in range(len(wanted))]


def _pairs(wanted: list[str], offered: list[str], free: list[int], taken: set[int]) -> dict[int, int]:
    pairs: dict[int, int] = {}
    ambiguous = _shared_lemmas(offered)
    for keys in (_exact, _whole_name, _lemmas, _synonyms):
        holders, claims = defaultdict(set), defaultdict(list)
        for index, name in enumerate(offered):
            for key in keys(name):
                holders[key].add(index)
        for position in free:
            name = wanted[position]
            found = set().union(*(holders[key] for key in keys(name)))
            sure = keys is _exact or not _whole_name(name) & ambiguous
            if position not in pairs and len(found) == 1 and sure:
                claims[found.pop()].append(position)
        used = taken | set(pairs.values())
        pairs |= {
            rivals[0]: index for index, rivals in claims.items() if len(rivals) == 1 and index not in used
        }
    return pairs


def _shared_lemmas(names: list[str]) -> set[str]:
    """Such as `crane`, which ImageNet has as a bird and as a machine."""
    counts = Counter(lemma for name in names for lemma in _lemmas(name))
    listed = {lemma for name in names if "," in name for lemma in _lemmas(name)}
    return {lemma for lemma in listed if counts[lemma] > 1}


def _renamed(
    wanted: list[str], offered: list[str], renames: Mapping[str, str | list[str]]
) -> dict[int, list[int]]:
    matches = {}
    for name, others in renames.items():
        indices = [
            _find(other, offered, "the teacher")
            for other in ([others] if isinstance(others, str) else others)
        ]
        matches[_find(name, wanted, "the data")] = list(dict.fromkeys(indices))
    for index, count in Counter(index for indices in matches.values() for index in indices).items():
        if count > 1:
            raise UserError(
                f"The class map gives {offered[index]!r} to {count} classes. Give it to one only."
            )
    return matches


def _find(name: str, names: list[str], owner: str) -> int:
    for keys in (_exact, _whole_name, _lemmas):
        found = [index for index, other in enumerate(names) if keys(name) & keys(other)]
        if len(found) == 1:
            return found[0]
        if found:
            raise UserError(
                f"The class map names {name!r}, which fits several classes of {owner}: "
                f"{', '.join(repr(names[index]) for index in found)}. Give one in full."
            )
    raise UserError(f"The class map names {name!r}, which is no class of {owner}. {suggest(name, names)}")


def _exact(name: str) -> set[str]:
    return {name}


def _whole_name(name: str) -> set[str]:
    if wordnet_id := re.match(r"n\d{8}(?!\d)", name):
        name = _imagenet("imagenet-1k").get(wordnet_id[0], name)
    return {re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())}


def _lemmas(name: str) -> set[str]:
    return {lemma for whole in _whole_name(name) for lemma in whole.split(",") if lemma}


def _synonyms(name: str) -> set[str]:
    return {min(group) for group in _SYNONYMS if group & _lemmas(name)}
