import numpy as np
import pytest
import torch
from PIL import Image

from visdistill.data.drawing import class_colours, draw, heat_map, save_gif, side_by_side, to_picture
from visdistill.structures import IGNORE, Boxes

BLACK = Image.new("RGB", (120, 80))


def test_eight_bit_colour_and_grey_keep_their_values():
    image = torch.tensor([10, 20, 30, 40], dtype=torch.uint8).view(4, 1, 1)
    assert to_picture(image, ["blue", "green", "red", "nir"]).getpixel((0, 0)) == (30, 20, 10)
    assert to_picture(image[:1], ["grey"]).getpixel((0, 0)) == (10, 10, 10)


@pytest.mark.parametrize("bands", [["red", "green", "blue"], ["vv", "vh"], [f"b{i}" for i in range(13)]])
def test_deep_images_are_stretched_over_their_real_pixels(bands):
    image = torch.linspace(3000, 4000, 100).repeat(len(bands), 2, 1)
    image[:, 1] = 65535
    pixels = np.asarray(to_picture(image, bands, valid=image[0] < 65535))
    assert pixels[0, 0].tolist() == [0] * 3 and pixels[0, -1].tolist() == [255] * 3
    assert int(pixels[0, 50, 0]) == pytest.approx(128, abs=3)
    assert not pixels[1].any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("valid", [None, torch.zeros(4, 4, dtype=torch.bool)])
def test_flat_and_empty_images_are_black(valid):
    assert to_picture(torch.full((1, 4, 4), 7.0), ["grey"], valid).getbbox() is None


def test_colours_are_distinct_and_stable():
    colours = class_colours(5000)
    assert len(set(colours)) == 5000
    assert class_colours(3) == colours[:3] and class_colours(150) == colours[:150]


def test_a_mask_tints_its_classes_and_leaves_ignored_pixels_clear():
    mask = torch.full((80, 120), IGNORE, dtype=torch.int16)
    mask[:, 60:] = 299
    drawn = draw(BLACK, mask, ["name"] * 300, longer_side=240)
    assert drawn.size == (240, 160) and drawn.getbbox() == (120, 0, 240, 160)
    assert drawn.getpixel((200, 9)) == pytest.approx(
        [0.55 * value for value in class_colours(300)[299]], abs=1
    )


def test_boxes_follow_the_picture_when_it_is_resized():
    boxes = Boxes(torch.tensor([[50.0, 70, 10, 30]]), torch.tensor([1]), scores=torch.tensor([0.9]))
    drawn = draw(BLACK, boxes, ["a", "b"], longer_side=240)
    assert drawn.getpixel((20, 100)) == drawn.getpixel((100, 140)) == class_colours(2)[1]
    assert drawn.getpixel((60, 100)) == (0, 0, 0)
    assert draw(BLACK, Boxes(torch.zeros(0, 4), torch.zeros(0).long()), ["a"]).getbbox() is None


@pytest.mark.parametrize("name", ["<script>", "$x^$", "_a", "道路", "дорога", "two\nlines", "caf\udce9"])
def test_any_class_name_is_drawn_on_a_copy(name):
    assert draw(BLACK, 0, [name]) == draw(BLACK, name, []) != draw(BLACK, "", [])
    assert BLACK.getbbox() is None


def test_a_heat_map_is_brightest_at_its_peak():
    heat = torch.tensor([[0, 0], [0, 5]], dtype=torch.bfloat16)
    brightness = np.asarray(heat_map(BLACK, heat).convert("L"))
    assert brightness.shape == (80, 120)
    assert brightness[-1, -1] == brightness.max() > brightness[0, 0] + 100


def test_panels_become_frames_of_a_gif(tmp_path):
    frames = [side_by_side({"Input": BLACK, "学生": Image.new("RGB", (120, 80), c)}) for c in ("red", "blue")]
    save_gif(frames, tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as film:
        film.seek(1)
        assert film.n_frames == 2 and film.convert("RGB").getpixel((200, 60)) == (0, 0, 255)
