"""Whole streets, seen from across the road, and close-ups of one object."""

from random import Random

import numpy as np

from visdistill.data.synthetic.canvas import Canvas
from visdistill.data.synthetic.paints import pick, shaded
from visdistill.data.synthetic.things import THINGS, add_thing
from visdistill.structures import Size


def street(size: Size, rng: Random) -> Canvas:
    canvas = Canvas(size)
    kerb, zoom = rng.uniform(0.58, 0.76), rng.uniform(0.85, 1.2)
    _backdrop(canvas, rng, kerb)
    for x in _places(canvas, rng, 0.45, chance=0.5):
        add_thing(canvas, rng, "tree", x, kerb - 0.08, zoom * rng.uniform(0.36, 0.56))
    for x in _places(canvas, rng, 0.25, chance=0.7):
        if rng.random() < 0.55:
            foot, height = kerb - rng.uniform(0.01, 0.06), zoom * rng.uniform(0.26, 0.36)
            add_thing(canvas, rng, "pedestrian", x, foot, height)
        else:
            height = zoom * rng.uniform(0.26, 0.36)
            add_thing(canvas, rng, "pole", x, kerb - 0.02, height)
            add_thing(canvas, rng, "sign", x, kerb - height, zoom * rng.uniform(0.13, 0.18))
    for x in _places(canvas, rng, 0.62, chance=0.7):
        add_thing(canvas, rng, "car", x, rng.uniform(kerb + 0.15, 0.98), zoom * rng.uniform(0.17, 0.24))
    return canvas


def close_up(kind: str, size: Size, rng: Random) -> Canvas:
    canvas = Canvas(size)
    half_width = max(abs(x) for design in THINGS[kind] for _, _, points in design for x in points[::2])
    height = min(0.85, 0.5 * canvas.width / half_width) * rng.uniform(0.72, 1)
    x, foot = canvas.width * rng.uniform(0.4, 0.6), 0.5 + height / 2 + rng.uniform(-0.04, 0.12)
    _backdrop(canvas, rng, kerb=foot - rng.uniform(0.03, 0.25))
    if kind in ("sign", "traffic_light"):
        height, foot = 0.75 * height, foot - 0.25 * height
        add_thing(canvas, rng, "pole", x, foot + 0.75, 0.8)
    add_thing(canvas, rng, kind, x, foot, height)
    return canvas


def _places(canvas: Canvas, rng: Random, spacing: float, chance: float) -> list[float]:
    """Positions along the street, far enough apart that objects of one row do not hide each other."""
    slots = np.arange(rng.uniform(0.2, 0.8) * spacing, canvas.width, spacing).tolist()
    return [x + spacing * rng.uniform(-0.12, 0.12) for x in slots if rng.random() < chance]


def _backdrop(canvas: Canvas, rng: Random, kerb: float) -> None:
    ground = kerb - rng.uniform(0.1, 0.16)
    _sky(canvas, rng)
    left = -rng.uniform(0, 0.2)
    while left < canvas.width:
        right = left + rng.uniform(0.25, 0.55)
        _building(canvas, rng, left, right, ground * rng.uniform(0.1, 0.7), kerb)
        left = right + rng.choice((0, 0, rng.uniform(0.05, 0.25)))
    _ground(canvas, rng, ground, kerb)


def _sky(canvas: Canvas, rng: Random) -> None:
    canvas.begin("sky")
    colour, cloud = pick("sky", rng), pick("white", rng)
    for top in np.arange(0, 1, 0.05).tolist():
        canvas.paint("box", (0, top, canvas.width, top + 0.05), shaded(colour, 0.9 + 0.4 * top))
    for x in _places(canvas, rng, 0.5, chance=0.5):
        y, size = rng.uniform(0.03, 0.25), rng.uniform(0.07, 0.15)
        canvas.paint("oval", (x - size, y, x + size, y + size / 2), cloud)
        canvas.paint("oval", (x - size / 2, y - size / 4, x + size / 2, y + size / 2), cloud)


def _building(canvas: Canvas, rng: Random, left: float, right: float, top: float, foot: float) -> None:
    canvas.begin("building")
    wall, glass = pick("wall", rng), pick("glass", rng)
    canvas.paint("box", (left, top, right, foot), wall)
    ridge, inset = rng.choice(((0.02, 0), (0.08, (right - left) / 2), (0.06, 0.05)))
    roof = (left, top, left + inset, top - ridge, right - inset, top - ridge, right, top)
    canvas.paint("polygon", roof, shaded(wall, 0.65))
    columns, storey, margin = rng.randint(2, 4), rng.uniform(0.09, 0.14), rng.uniform(0.15, 0.3)
    bay = (right - left) / columns
    for y in np.arange(top + 0.03, foot - storey, storey).tolist():
        for x in (left + bay * column for column in range(columns)):
            window = (x + bay * margin, y, x + bay * (1 - margin), y + storey * 0.55)
            canvas.paint("box", window, shaded(glass, rng.uniform(0.75, 1.15)))


def _ground(canvas: Canvas, rng: Random, ground: float, kerb: float) -> None:
    width, tilt = canvas.width, rng.uniform(-0.025, 0.025)
    stone, marking = pick("stone", rng), pick("white", rng)

    def below(y: float) -> tuple[float, ...]:
        return 0, y - tilt, width, y + tilt, width, 1, 0, 1

    canvas.begin("pavement")
    canvas.paint("polygon", below(ground), stone)
    for x in _places(canvas, rng, rng.uniform(0.1, 0.2), chance=1):
        canvas.paint(
            "polygon", (x, ground + 0.025, x + 0.008, ground + 0.025, x - 0.2, 1), shaded(stone, 0.85)
        )
    canvas.paint("polygon", below(kerb - 0.015), shaded(stone, 0.75))
    canvas.begin("road")
    canvas.paint("polygon", below(kerb), pick("asphalt", rng))
    middle, dash = (kerb + 1.04) / 2, rng.uniform(0.08, 0.16)
    for x in _places(canvas, rng, 2 * dash, chance=0.9):
        y = middle + tilt * (2 * x / width - 1)
        canvas.paint("box", (x - dash / 2, y, x + dash / 2, y + 0.012), marking)
