"""Known float64 values of every loss."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from visdistill import losses

REFERENCE = json.loads(Path(__file__).with_name("losses.json").read_text())
CASES = {case["id"]: case for case in REFERENCE["cases"]}
INTEGERS = {"labels", "labels_partner", "groups"}
PLAIN = {"student_sets", "teacher_sets", "image_size"}


def as_input(name, value, case):
    if name in PLAIN:
        return value
    if isinstance(value, dict):
        return {key: as_input(key, item, case) for key, item in value.items()}
    if name == "boxes" or case["loss"] in ("multi_hint", "csn_kl"):
        return [torch.tensor(item, dtype=torch.float64) for item in value]
    return torch.tensor(value, dtype=torch.int64 if name in INTEGERS else torch.float64)


def arguments(case):
    given = {name: as_input(name, value, case) for name, value in case["inputs"].items()}
    if weights := given.get("critic"):
        given["critic"] = lambda x: F.conv2d(
            F.conv2d(x, weights["w1"], weights["b1"], padding=1).tanh(), weights["w2"]
        )
    return given | {"temperature" if name == "T" else name: value for name, value in case["params"].items()}


def close_to(expected):
    return pytest.approx(expected, rel=REFERENCE["rtol"], abs=REFERENCE["atol"])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_value(case):
    value = getattr(losses, case["loss"])(**arguments(case))
    assert (value.shape, value.dtype) == ((), torch.float64)
    assert value.item() == close_to(case["expected"])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "expected_band" in case])
def test_band(name):
    given = arguments(CASES[name])
    band = losses.edge_band(given["labels"], given["radius"], given["ignore_index"])
    assert band.tolist() == CASES[name]["expected_band"]


def test_holistic_terms():
    given = arguments(CASES["holistic"])
    shared = given["student"].requires_grad_(), given["teacher"], given["critic"]
    terms = {
        "student": losses.holistic_student(*shared).item(),
        "penalty": losses.gradient_penalty(*shared, given["mix"]).item(),
        "critic_hinge": losses.critic_hinge(*shared).item(),
    }
    assert terms == close_to(CASES["holistic"]["expected_terms"])


def test_fgd_terms():
    factors = {"fg": "alpha", "bg": "beta", "attention": "gamma", "global": "lam"}
    given = arguments(CASES["fgd"]) | dict.fromkeys(factors.values(), 0.0)
    terms = {term: losses.fgd(**given | {factor: 1.0}).item() for term, factor in factors.items()}
    assert terms == close_to(CASES["fgd"]["expected_terms"])


def test_spectral_clusters():
    given = arguments(CASES["spectral"])
    found = losses.spectral_clusters(given["teacher"], given["clusters"], given["max_grid"])
    expected = torch.tensor(CASES["spectral"]["expected_clusters"])
    assert torch.equal(found[:, None] == found[..., None], expected[:, None] == expected[..., None])


def load(module, weights):
    for parameter, weight in zip(module.double().parameters(), weights, strict=True):
        parameter.data = weight.reshape(parameter.shape)
    return module


def test_the_generator_module_gives_the_same_value():
    given = arguments(CASES["mgd_spatial"])
    given["generator"] = load(losses.MGDGenerator(4), given["generator"].values())
    assert losses.mgd(**given).item() == close_to(CASES["mgd_spatial"]["expected"])


def test_the_fgd_module_gives_the_same_value():
    given = arguments(CASES["fgd"])
    contexts = *given["context_student"].values(), *given["context_teacher"].values()
    module = load(losses.FGD(3, 4), [given["adapter_weight"], given["adapter_bias"], *contexts])
    value = module(given["student"], given["teacher"], given["boxes"], given["image_size"])
    assert value.item() == close_to(CASES["fgd"]["expected"])
