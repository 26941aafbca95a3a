import json

import torch
from safetensors.torch import load_file

import visdistill
from tests.commands.conftest import QUICK


def distill(case, out, **options):
    return visdistill.distill(
        case.data, out, **{"teacher": case.teacher, "student": "tiny", **QUICK, **options}
    )


def same_weights(first, second):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
