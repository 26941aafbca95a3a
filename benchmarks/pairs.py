"""Do the named recipes work between unlike networks, with no layer named?

    python benchmarks/pairs.py DATA OUT [RECIPE_OR_TEACHER ...]

Each teacher is trained briefly on DATA, a segmentation data set, and then teaches for a few steps with the
health checks set to stop the run. The runs are far too short to rank anything: they show that every term
reaches the student and falls.
"""

import json
import statistics
import sys
from pathlib import Path

import visdistill
from visdistill.config.recipe import read_recipe

SMALL = {"max_side": 160, "size": "64x96", "batch_size": 4}
PAIRS = [
    # recipe, then teacher and student, each with its weights
    (
        "structured",
        "torchvision:deeplabv3_resnet50",
        "timm:resnet50",
        "torchvision:deeplabv3_mobilenet_v3_large",
        "timm:mobilenetv3_large_100",
    ),
    ("skd", "pspnet/resnet50", None, "pspnet/resnet18", None),
    ("structured", "segformer/mit_b2", "none", "segformer/mit_b0", "none"),
    ("edge", "hf:facebook/dinov2-small", None, "mobilenetv3_large_100", None),
]


def main(data: str, out: str, *chosen: str) -> bool:
    rows, fell = [], True
    for number, (name, teacher, teacher_weights, student, student_weights) in enumerate(PAIRS):
        if chosen and not {name, teacher} & set(chosen):
            continue
        folder = Path(out) / str(number)
        visdistill.train(
            data, folder / "teacher", model=teacher, weights=teacher_weights, epochs=0.7, **SMALL
        )
        recipe = read_recipe(name).model_copy(update={"health_stops": True})
        options = {"student": student, "student_weights": student_weights, "recipe": recipe, "epochs": 0.5}
        results = visdistill.distill(data, folder / "student", teacher=folder / "teacher", **options, **SMALL)
        log = [json.loads(line)["terms"] for line in (folder / "student/log.jsonl").read_text().splitlines()]
        changes = []
        for term in log[0]:
            first, last = (statistics.mean(line[term] for line in part) for part in (log[:10], log[-10:]))
            changes.append(f"`{term}` {first:.3g} → {last:.3g}")
            fell &= last < first or term == "holistic"
        score = results.models["teacher"].score
        rows.append(f"| `{teacher}` ({score:.0f}) | `{student}` | `{name}` | {', '.join(changes)} |")
    print(
        "| teacher (mIoU) | student | recipe | first ten steps → last ten |\n| --- | --- | --- | --- |",
        *rows,
        sep="\n",
    )
    return fell


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else "A term did not fall.")
