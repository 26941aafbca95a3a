"""Random colours for each material. Their ranges overlap, so that colour alone does not give the class."""

import colorsys
from random import Random

from visdistill.data.drawing import Colour

_ANY = (0.0, 1.0)
# Ranges of hue, saturation and value.
_MATERIALS = {
    "body": (_ANY, (0.1, 0.85), (0.35, 0.95)),
    "trim": (_ANY, (0.0, 0.7), (0.2, 0.9)),
    "bright": (_ANY, (0.7, 1.0), (0.65, 1.0)),
    "wall": (_ANY, (0.05, 0.45), (0.45, 0.95)),
    "sky": ((0.5, 0.72), (0.05, 0.6), (0.75, 1.0)),
    "glass": ((0.5, 0.65), (0.15, 0.5), (0.3, 0.95)),
    "leaf": ((0.05, 0.42), (0.45, 0.85), (0.35, 0.75)),
    "bark": ((0.04, 0.1), (0.3, 0.6), (0.2, 0.45)),
    "skin": ((0.04, 0.09), (0.25, 0.6), (0.35, 0.98)),
    "asphalt": (_ANY, (0.0, 0.12), (0.25, 0.58)),
    "stone": ((0.0, 0.18), (0.0, 0.3), (0.5, 0.85)),
    "metal": (_ANY, (0.0, 0.25), (0.15, 0.5)),
    "dark": (_ANY, (0.0, 0.2), (0.06, 0.18)),
    "white": (_ANY, (0.0, 0.08), (0.85, 1.0)),
}


def pick(material: str, rng: Random) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(*(rng.uniform(*span) for span in _MATERIALS[material]))
    return round(255 * red), round(255 * green), round(255 * blue)


def shaded(colour: Colour, light: float) -> Colour:
    red, green, blue = (min(255, round(value * light)) for value in colour)
    return red, green, blue
