import pytest

from visdistill.errors import UserError
from visdistill.models.classes import imagenet_classes, match_classes

IMAGENETTE = {
    "tench": 0,
    "english_springer": 217,
    "cassette_player": 482,
    "chain_saw": 491,
    "church": 497,
    "french_horn": 566,
    "garbage_truck": 569,
    "gas_pump": 571,
    "golf_ball": 574,
    "parachute": 701,
}


def test_folder_names_find_imagenet_classes():
    assert match_classes(list(IMAGENETTE), imagenet_classes()) == [[index] for index in IMAGENETTE.values()]
    assert match_classes(["n03000684", "n01440764-tench", "n02012849"], imagenet_classes()) == [
        [491],
        [0],
        [134],
    ]


def test_imagenet_names_are_distinct_and_match_themselves_in_any_order():
    names = imagenet_classes()
    assert match_classes(names[::-1], names) == [[index] for index in reversed(range(1000))]


@pytest.mark.parametrize("name", ["crane", "Maillot", "Cardigan", "unicorn"])
def test_an_ambiguous_or_unknown_name_matches_nothing(name):
    assert match_classes([name], imagenet_classes()) == [[]]


def test_spelling_and_synonyms():
    wanted = ["Traffic-Light", "pedestrian", "aeroplane", "pottedplant"]
    assert match_classes(wanted, ["person", "airplane", "potted plant", "traffic light"]) == [
        [3],
        [0],
        [1],
        [2],
    ]


def test_no_offered_class_serves_two():
    assert match_classes(["pedestrian", "person"], ["person", "car"]) == [[], [0]]
    assert match_classes(["pedestrian", "people"], ["person", "car"]) == [[], []]


def test_renames_win():
    offered = ["car", "bus", "truck", "person"]
    assert match_classes(["vehicle", "car", "person"], offered, {"Vehicle": ["car", "bus"]}) == [
        [0, 1],
        [],
        [3],
    ]


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        ({"vehicel": "car"}, "Did you mean 'vehicle'"),
        ({"vehicle": "cars"}, "Did you mean 'car'"),
        ({"vehicle": "car", "other": "car"}, "one only"),
        ({"vehicle": "crane"}, "several classes"),
    ],
)
def test_wrong_renames_are_refused(renames, message):
    with pytest.raises(UserError, match=message):
        match_classes(["vehicle", "other"], ["car", "crane, bird", "crane, machine"], renames)
