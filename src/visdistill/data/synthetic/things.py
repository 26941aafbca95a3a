"""The objects of a street, as outlines that each drawing colours, stretches and mirrors anew."""

from random import Random

from visdistill.data.synthetic.canvas import Canvas, Shape
from visdistill.data.synthetic.paints import pick, shaded

Part = tuple[Shape, str, tuple[float, ...]]
"""A shape, its material and its points. An object is 1 high; x is from its middle and y up from its foot."""


def _disc(material: str, x: float, y: float, radius: float) -> Part:
    return "oval", material, (x - radius, y - radius, x + radius, y + radius)


def _wheels(reach: float, radius: float, hub: float = 0.45) -> list[Part]:
    rings = (("dark", radius), ("stone", radius * hub))
    return [_disc(material, x, radius, size) for x in (-reach, reach) for material, size in rings]


def _head(x: float) -> list[Part]:
    return [_disc("dark", x - 0.015, 0.9, 0.1), _disc("skin", x + 0.01, 0.87, 0.09)]


def _person(stride: float) -> list[Part]:
    return [
        ("polygon", "trim", (-0.13, 0.45, 0.04, 0.45, 0.02 - stride, 0, -0.11 - stride, 0)),
        ("polygon", "trim", (-0.04, 0.45, 0.13, 0.45, 0.11 + stride, 0, stride - 0.02, 0)),
        ("polygon", "body", (-0.14, 0.78, 0.14, 0.78, 0.22, 0.46, 0.14, 0.4, -0.14, 0.4, -0.22, 0.46)),
        _disc("skin", -0.19, 0.43, 0.04),
        _disc("skin", 0.19, 0.43, 0.04),
        *_head(0),
    ]


def _car(roof_start: float) -> list[Part]:
    return [
        ("polygon", "body", (-1.1, 0.18, -1.1, 0.58, 0.6, 0.62, 1.06, 0.52, 1.12, 0.18)),
        ("polygon", "body", (roof_start - 0.25, 0.55, roof_start, 1, 0.32, 1, 0.66, 0.55)),
        ("polygon", "glass", (roof_start - 0.08, 0.62, roof_start + 0.07, 0.9, 0.27, 0.9, 0.49, 0.62)),
        ("box", "body", (-0.15, 0.6, -0.09, 0.92)),
        ("box", "white", (0.96, 0.38, 1.08, 0.48)),
        *_wheels(0.66, 0.24),
    ]


def _tree(*leaves: Part) -> list[Part]:
    return [("box", "bark", (-0.04, 0, 0.04, 0.5)), *leaves]


_CROWN = ((-0.18, 0.52, 0.17), (0.18, 0.54, 0.17), (-0.12, 0.72, 0.18), (0.13, 0.74, 0.17), (0, 0.83, 0.17))
_TIERS = ((0.3, 0.2), (0.24, 0.4), (0.17, 0.6))

# Each kind has one or more designs.
THINGS: dict[str, list[list[Part]]] = {
    "car": [_car(-0.5), _car(-0.84)],
    "pedestrian": [_person(0.02), _person(0.12)],
    "tree": [
        _tree(*(_disc("leaf", *blob) for blob in (*_CROWN, (0, 0.58, 0.17)))),
        _tree(*(("polygon", "leaf", (-half, y, half, y, 0, y + 0.4)) for half, y in _TIERS)),
    ],
    "sign": [
        [_disc("bright", 0, 0.5, 0.5), ("box", "white", (-0.32, 0.4, 0.32, 0.6))],
        [_disc("bright", 0, 0.5, 0.5), _disc("white", 0, 0.5, 0.32), _disc("dark", 0, 0.5, 0.12)],
        [
            ("polygon", "bright", (-0.58, 0, 0.58, 0, 0, 1)),
            ("polygon", "white", (-0.3, 0.16, 0.3, 0.16, 0, 0.68)),
        ],
        [("box", "bright", (-0.48, 0, 0.48, 1)), ("polygon", "white", (-0.25, 0.2, 0.32, 0.5, -0.25, 0.8))],
    ],
    "pole": [[("box", "metal", (-0.045, 0, 0.045, 1)), ("box", "metal", (-0.07, 0, 0.07, 0.12))]],
    "bus": [
        [
            ("polygon", "body", (-1.05, 0.14, -1.05, 1, 0.98, 1, 1.05, 0.5, 1.05, 0.14)),
            *(("box", "glass", (x, 0.56, x + 0.3, 0.88)) for x in (-0.95, -0.57, -0.19, 0.19)),
            ("box", "trim", (-1.05, 0.36, 1.05, 0.46)),
            ("box", "glass", (0.68, 0.22, 0.92, 0.88)),
            *_wheels(0.52, 0.17),
        ]
    ],
    "truck": [
        [
            ("box", "metal", (-1, 0.14, 0.9, 0.3)),
            ("box", "trim", (-1, 0.28, 0.36, top)),
            ("polygon", "body", (0.42, 0.16, 0.42, 0.84, 0.82, 0.84, 1, 0.5, 1, 0.16)),
            ("polygon", "glass", (0.54, 0.52, 0.54, 0.77, 0.78, 0.77, 0.91, 0.52)),
            *_wheels(0.64, 0.18),
        ]
        for top in (0.55, 1)
    ],
    "cyclist": [
        [
            *_wheels(0.32, 0.21, hub=0.75),
            ("polygon", "bright", (-0.32, 0.2, -0.12, 0.46, 0.25, 0.54, 0.33, 0.2, 0.2, 0.4, 0, 0.18)),
            ("polygon", "trim", (-0.2, 0.52, -0.04, 0.56, 0.1, 0.4, 0.04, 0.14, -0.05, 0.14, -0.03, 0.38)),
            ("polygon", "body", (-0.21, 0.5, -0.08, 0.8, 0.1, 0.78, 0.28, 0.55, 0.06, 0.63, -0.02, 0.5)),
            *_head(0.06),
        ]
    ],
    "traffic_light": [
        [
            ("box", "metal", (-0.2, 0, 0.2, 1)),
            *(_disc("bright" if y == lit else "stone", 0, y, 0.13) for y in (0.18, 0.5, 0.82)),
        ]
        for lit in (0.18, 0.5, 0.82)
    ],
}


def add_thing(canvas: Canvas, rng: Random, kind: str, x: float, foot: float, height: float) -> None:
    """Paints an object that stands on the point (x, foot)."""
    parts = rng.choice(THINGS[kind])
    colours = {material: pick(material, rng) for _, material, _ in parts}
    across = height * rng.choice((-1, 1)) * rng.uniform(0.88, 1.12)
    canvas.begin(kind)
    for shape, material, points in parts:
        placed = [foot - value * height if i % 2 else x + value * across for i, value in enumerate(points)]
        light = rng.uniform(0.8, 1.2) if material == "leaf" else 1
        canvas.paint(shape, placed, shaded(colours[material], light))
