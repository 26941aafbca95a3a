"""Making a validation split that shares no scene or video with training."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from visdistill.data.catalog import Item
from visdistill.data.checking.ground import components, touching_groups
from visdistill.data.checking.survey import digest_of
from visdistill.data.reading.header import Header
from visdistill.data.reading.text import natural
from visdistill.data.windows import WindowItem
from visdistill.errors import UserError
from visdistill.structures import Window

SHARE = 0.2
_LEAST_SHARE, _MOST_SHARE = 0.05, 0.5
_SEQUENCE = re.compile(r"(?<![a-z])(frame|tile|patch|chip|vid|video|seq|slice)(?![a-z])")


@dataclass(frozen=True)
class Candidate:
    name: str
    """Without its class folder."""
    header: Header
    digest: str
    classes: frozenset[int]
    stratum: int
    """Each stratum gives its share: an image's class in classification, and otherwise 0."""


def hold_out(candidates: Sequence[Candidate], groups: str | None) -> tuple[set[int], str]:
    """The positions of the validation images, and how they were chosen."""
    held, how = set[int](), ""
    for keys, how, strict in _groupings(candidates, groups):  # noqa: B007
        held = _pick(candidates, keys)
        if not strict or _is_enough(candidates, held):
            break
    # Copies of one image stay on one side.
    digests = {candidates[index].digest for index in held}
    copies = {index for index, candidate in enumerate(candidates) if candidate.digest in digests}
    return copies if len(copies) <= max(len(held), _MOST_SHARE * len(candidates)) else held, how


def split_by_area(scene: Item) -> tuple[Item, Item]:
    """Training and validation parts of one scene. The second is a strip across its longer side."""
    height, width = scene.size
    if width >= height:
        edge = width - round(width * SHARE)
        parts = Window(0, 0, height, edge), Window(0, edge, height, width - edge)
    else:
        edge = height - round(height * SHARE)
        parts = Window(0, 0, edge, width), Window(edge, 0, height - edge, width)
    return WindowItem(scene, parts[0]), WindowItem(scene, parts[1])


def _groupings(
    candidates: Sequence[Candidate], groups: str | None
) -> Iterator[tuple[Sequence[Hashable], str, bool]]:
    """A group key for each image, from the safest way of grouping to the last resort."""
    names = [candidate.name for candidate in candidates]
    alone = [(candidate.stratum, candidate.name) for candidate in candidates]
    if groups is not None:
        if groups.lower() == "none":
            yield alone, "at random", False
        else:
            yield [_group_of(name, groups) for name in names], "keeping the `groups` whole", False
        return
    on_ground = touching_groups([candidate.header for candidate in candidates])
    stems = [re.split(r"[\s_./-]+", name.rpartition(".")[0].lower() or name) for name in names]
    for depth in range(1, min(max(map(len, stems)), 12)):
        keys = [
            tuple(stem[:depth]) if len(stem) > depth else own for stem, own in zip(stems, alone, strict=True)
        ]
        if 1 < len(set(keys)) < len(keys):
            shared = Counter(keys).most_common(1)[0][0]
            example = names[keys.index(shared)]
            how = f"keeping together images whose names begin alike (the first {depth} parts of {example})"
            yield _merged(keys, on_ground), how, True
    if on_ground is not None:
        yield on_ground, "keeping together tiles that touch on the ground", True
        order = sorted(range(len(names)), key=lambda index: candidates[index].header.bounds)
        yield _runs(order), "as a strip of the area", True
    elif all(_SEQUENCE.search(name.lower()) for name in names):
        yield (
            _runs(sorted(range(len(names)), key=lambda index: natural(names[index]))),
            "as one unbroken run",
            True,
        )
    yield [candidate.digest for candidate in candidates], "at random", True
    yield alone, "at random", False


def _merged(keys: Sequence[Hashable], others: Sequence[int] | None) -> Sequence[Hashable]:
    """Groups joined wherever another grouping links them."""
    if others is None:
        return keys
    first: dict[Hashable, int] = {}
    links = [(index, first.setdefault(key, index)) for index, key in enumerate(keys)]
    return components(len(keys), [*links, *enumerate(others)])


def _group_of(name: str, groups: str) -> str:
    if groups.lower() == "folder":
        return name.rpartition("/")[0]
    if not (match := re.search(groups, name.rpartition("/")[2]) or re.search(groups, name)):
        raise UserError(
            f"`groups` ({groups}) does not match {name}. Give a pattern that matches every image."
        )
    return match[1] if match.groups() else match[0]


def _runs(order: list[int]) -> list[Hashable]:
    """Two groups: the last images in this order, and the rest."""
    last = set(order[-max(1, round(len(order) * SHARE)) :])
    return [index in last for index in range(len(order))]


def _pick(candidates: Sequence[Candidate], keys: Sequence[Hashable]) -> set[int]:
    """Takes whole groups in a seeded order while that brings their strata nearer to their share."""
    members = defaultdict(list)
    for index, key in enumerate(keys):
        members[key].append(index)
    sizes = Counter(candidate.stratum for candidate in candidates)
    wanted = {stratum: max(1, round(size * SHARE)) for stratum, size in sizes.items()}
    in_training = Counter(class_ for candidate in candidates for class_ in candidate.classes)
    taken, held = Counter[int](), set[int]()
    order = sorted(
        members.values(), key=lambda group: digest_of(min(candidates[index].name for index in group))
    )
    # The second pass gives a stratum that has nothing yet its smallest group, even if that is too much.
    for groups, needy in ((order, False), (sorted(order, key=len), True)):
        for group in groups:
            if group[0] in held:
                continue
            strata = Counter(candidates[index].stratum for index in group)
            if needy:
                helps = any(taken[s] < _LEAST_SHARE * sizes[s] for s in strata)
            else:
                helps = (
                    sum(abs(taken[s] + n - wanted[s]) - abs(taken[s] - wanted[s]) for s, n in strata.items())
                    < 0
                )
            if not helps or any(taken[s] + n > _MOST_SHARE * sizes[s] for s, n in strata.items()):
                continue
            classes = Counter(class_ for index in group for class_ in candidates[index].classes)
            # Training must keep every class, unless a set is so small that no image could be spared then.
            if all(in_training[class_] > n for class_, n in classes.items()) or (needy and len(group) == 1):
                in_training.subtract(classes)
                taken.update(strata)
                held.update(group)
    return held


def _is_enough(candidates: Sequence[Candidate], held: set[int]) -> bool:
    sizes = Counter(candidate.stratum for candidate in candidates)
    taken = Counter(candidates[index].stratum for index in held)
    return bool(held) and all(
        taken[stratum] >= _LEAST_SHARE * size for stratum, size in sizes.items() if size >= 5
    )
