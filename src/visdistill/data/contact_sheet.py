"""A page of examples with their labels drawn, to see at a glance that the data was read rightly."""

import math

from PIL import Image, ImageDraw

from visdistill.data.catalog import Catalog, Item
from visdistill.data.drawing import class_colours, draw, font_of_size, one_line, to_picture
from visdistill.structures import Window

_CELL, _CAPTION, _MARGIN, _COLUMNS = 320, 18, 6, 4
_LARGEST_VIEW, _MOST_IN_LEGEND = 2048, 160
_SHOWN = {"train": 8, "val": 4, "test": 4, "unlabelled": 4}


def contact_sheet(catalog: Catalog) -> Image.Image:
    """Images from all over each split. Of a large scene, the middle is shown."""
    chosen = []
    for split, items in (catalog.splits | {"unlabelled": catalog.unlabelled}).items():
        count = min(len(items), _SHOWN[split])
        chosen += [(split, items[index * len(items) // count]) for index in range(count)]
    pictures = [_picture(item, catalog) for _, item in chosen]
    width = _CELL + _MARGIN
    height = max((picture.height for picture in pictures), default=0) + _CAPTION + _MARGIN
    columns, rows = max(1, min(_COLUMNS, len(chosen))), math.ceil(len(chosen) / _COLUMNS)
    legend = catalog.classes[:_MOST_IN_LEGEND] if catalog.task == "segmentation" else []
    legend_height = math.ceil(len(legend) / (2 * columns)) * _CAPTION
    sheet = Image.new("RGB", (columns * width + _MARGIN, rows * height + legend_height + _MARGIN), "white")
    pen, font = ImageDraw.Draw(sheet), font_of_size(11)
    for index, ((split, item), picture) in enumerate(zip(chosen, pictures, strict=True)):
        left, top = _MARGIN + index % columns * width, _MARGIN + index // columns * height
        sheet.paste(picture, (left, top + _CAPTION))
        pen.text((left, top + 2), f"{split}: {_ending(item.name, 40)}", "black", font)
    for index, (name, colour) in enumerate(zip(legend, class_colours(len(catalog.classes)), strict=False)):
        row, column = divmod(index, 2 * columns)
        left, top = _MARGIN + column * width // 2, _MARGIN + rows * height + row * _CAPTION
        pen.rectangle((left, top, left + 12, top + 12), colour)
        pen.text((left + _CAPTION, top), _ending(name, 22), "black", font)
    return sheet


def _ending(text: str, length: int) -> str:
    line = one_line(text)
    return line if len(line) <= length else f"...{line[3 - length :]}"


def _picture(item: Item, catalog: Catalog) -> Image.Image:
    window = None
    if catalog.scenes and max(item.size) > _LARGEST_VIEW:
        height, width = (min(side, _LARGEST_VIEW) for side in item.size)
        window = Window((item.size[0] - height) // 2, (item.size[1] - width) // 2, height, width)
    sample = item.read(window)
    return draw(to_picture(sample.image, catalog.bands, sample.valid), sample.target, catalog.classes, _CELL)
