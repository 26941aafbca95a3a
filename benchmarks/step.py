"""The cost of a distillation step against a plain one, loading included.

    python benchmarks/step.py [DATA]

DATA is a segmentation data set; by default, generated scenes of 360x480. Models and settings are the defaults
of `visdistill run`, with random weights, which cost the same.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from machine import hardware

from visdistill.commands.steps.building import build
from visdistill.commands.steps.fitting import trainer_for
from visdistill.commands.steps.lesson import distillation, supervised
from visdistill.commands.steps.planning import plan
from visdistill.config.settings import DistillSettings
from visdistill.data.synthetic import write_demo_data

WARM_UP, ROUNDS = 3, 20
LIMIT = 1.25


def main(scratch: Path) -> bool:
    data = Path(sys.argv[1]) if len(sys.argv) > 1 else scratch / "data"
    if len(sys.argv) == 1:
        write_demo_data("segmentation", data, labelled=64, unlabelled=0, val=8, size=(360, 480))
    lessons = {}
    for name, cache in {"student alone": "off", "cached teacher": "warp", "live teacher": "off"}.items():
        options = {"teacher_weights": "none", "student_weights": "none", "cache": cache}
        job = plan(DistillSettings, data, scratch / "out", None, (), options)
        student = build(job, "student")
        lesson = (
            distillation(job, student, build(job, "teacher"))
            if lessons
            else supervised(job, student, job.settings.epochs)
        )
        if lesson.cache:
            lesson.cache.fill(lesson.teach)
        for index in range(len(lesson.batches.pool)):  # As after the first epoch.
            lesson.batches.pool[index]
        lessons[name] = lesson.batches, trainer_for(job, lesson)

    times = {name: [] for name in lessons}
    for index in range(WARM_UP + ROUNDS):
        for name, (batches, trainer) in lessons.items():
            started = time.perf_counter()
            trainer.step(batches[index], index).loss.item()
            times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(values[WARM_UP:]) for name, values in times.items()}
    print(f"{hardware(job.device.type)}; medians of {ROUNDS} interleaved steps\n")
    print("| step | ms | ratio |\n| --- | ---: | ---: |")
    for name, seconds in medians.items():
        print(f"| {name} | {1000 * seconds:.0f} | {seconds / medians['student alone']:.2f} |")
    return medians["cached teacher"] <= LIMIT * medians["student alone"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if main(Path(folder)) else f"A cached step costs more than {LIMIT} plain ones.")
