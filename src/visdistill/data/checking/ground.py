"""Which georeferenced tiles touch each other."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product

from visdistill.data.reading.header import Header


def components(count: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """For each of `count` things, the first one that it is linked to, directly or not."""
    parents = list(range(count))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for one, other in links:
        first, second = sorted((root(one), root(other)))
        parents[second] = first
    return [root(index) for index in range(count)]


def touching_groups(headers: Sequence[Header]) -> list[int] | None:
    """A group for each tile, or `None` if the tiles do not lie at places of their own."""
    if not all(header.transform for header in headers):
        return None
    # Tiles that were all given one made-up position say nothing about where they are.
    first_at: dict[tuple[str | None, tuple[float, ...]], int] = {}
    links = [(index, first_at.setdefault((h.crs, h.bounds), index)) for index, h in enumerate(headers)]
    if len(first_at) == 1:
        return None
    sides: dict[str | None, float] = defaultdict(float)
    for crs, (x0, y0, x1, y1) in first_at:
        sides[crs] = max(sides[crs], x1 - x0, y1 - y0)
    # Only tiles in neighbouring cells of a coarse grid are compared, which keeps the time linear.
    cells: dict[tuple[str | None, int, int], list[tuple[int, tuple[float, ...]]]] = defaultdict(list)
    for (crs, (x0, y0, x1, y1)), index in first_at.items():
        gap = (x1 - x0) / headers[index].size[1]
        column, row = (math.floor(edge / (1.1 * sides[crs])) for edge in (x0, y0))
        for right, down in product((-1, 0, 1), repeat=2):
            for other, (a0, b0, a1, b1) in cells.get((crs, column + right, row + down), ()):
                if max(a0 - x1, x0 - a1, b0 - y1, y0 - b1) < gap:
                    links.append((index, other))
        cells[crs, column, row].append((index, (x0, y0, x1, y1)))
    return components(len(headers), links)
