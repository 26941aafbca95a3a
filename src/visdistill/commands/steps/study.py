"""What `run` and `compare` share: one teacher, and for each seed a baseline and students from one start."""

import copy
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from visdistill import ranks
from visdistill.commands.steps import diagnosis, frozen_plan, teachers
from visdistill.commands.steps.building import build
from visdistill.commands.steps.estimate import Pace, announce, describe
from visdistill.commands.steps.evidence import Evidence
from visdistill.commands.steps.fitting import fit, is_finished
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import Lesson, distillation, supervised
from visdistill.config.recipe import Recipe
from visdistill.config.settings import StudySettings
from visdistill.console import warn
from visdistill.data.catalog import Item
from visdistill.models.folder import WEIGHTS_FILE, save_model
from visdistill.models.model import Model
from visdistill.training.evaluation import scored_split

_LEAST_TRAINING = 0.25
"""The share of --minutes that goes to training, however long the rest takes."""


class Seed(NamedTuple):
    number: int
    folder: Path
    evidence: Evidence


class Study:
    def __init__(
        self, job: Job[StudySettings], recipes: Mapping[str, Recipe], teacher_labels: list[Item] | None = None
    ) -> None:
        """`recipes` are by their student's folder. The teacher learns from `teacher_labels`, if given."""
        self.job, self.recipes, self._started = job, recipes, time.monotonic()
        self.evidence = Evidence(job.data, job.name, job.device)
        self._members = teachers.recruited(job, teacher_labels or job.labelled)
        self.teacher = teachers.together([member.model for member in self._members])
        self.findings: list[str] = []
        self._only_guide = False

    def plan(self, afterwards: float = 0, passes: int = 0) -> dict[str, Lesson]:
        """Fits the lengths to --minutes and tells the plan. Returns a preview of each recipe's lesson.

        Training is followed by so many seconds, and so many passes of the student over the scored split.
        """
        job, start = self.job, build(self.job, "student")
        # Built now, so that a recipe which does not suit these models fails before any training.
        previews = self._previews(start)
        paces = [Pace(member.job, member.model) for member in self._members], Pace(job, start)
        images = len(job.data.splits[scored_split(job.data)])
        passes += job.settings.seeds * (1 + len(self.recipes))
        rest = afterwards + images * (sum(pace.an_answer for pace in paces[0]) + passes * paces[1].an_answer)
        training = self._training_seconds(*paces, previews)
        if job.settings.minutes and not (job.out / frozen_plan.FILE_NAME).exists():
            spent = ranks.on_main(lambda: time.monotonic() - self._started)
            # Twice, since a cache's filling does not grow in step with the epochs.
            for _ in range(2):
                self._stretch(_affordable(job.settings.minutes, spent + rest) / training)
                previews = self._previews(start)
                training = self._training_seconds(*paces, previews)
        first = next(iter(previews.values()))
        lines = [
            describe("Teacher", member.model, self._tuning_steps(member)) for member in self._members
        ] + [describe("Baseline and student", start, first.steps)]
        for folder, preview in previews.items():
            lines += [f"Recipe {self.recipes[folder].name}", *(f"  {line}" for line in preview.describe())]
        announce(job, lines, training + rest)
        self._only_guide = all(preview.reads_only_guide for preview in previews.values())
        self.findings += diagnosis.of_plan(first, self.teacher)
        return previews

    def train_teacher(self) -> None:
        seconds = 0.0
        for member in self._members:
            if member.needs_tuning:
                seconds += fit(member.job, self._tuning(member), member.folder, "Teacher")
            else:
                ranks.on_main(lambda member=member: save_model(member.model, member.folder))  # type: ignore[misc]
        self.teacher = teachers.together([member.model for member in self._members])
        file = self._members[0].folder / WEIGHTS_FILE if len(self._members) == 1 else None
        self.evidence.score("teacher", self.teacher, file, seconds)

    def seeds(self) -> Iterator[Seed]:
        """The first seed's models are the run's own. The others' are only scored."""
        job = self.job
        yield Seed(job.settings.seed, job.out, self.evidence)
        for number in range(job.settings.seed + 1, job.settings.seed + job.settings.seeds):
            yield Seed(number, job.out / "seeds" / str(number), Evidence(job.data, job.name, job.device))

    def train_baseline(self, seed: Seed) -> None:
        job = self._job_for(seed=seed.number)
        self._train(
            job, supervised(job, build(job, "student"), job.settings.epochs), seed, "baseline", "baseline"
        )
        if seed.evidence is self.evidence:
            scores = self.evidence.scores
            self.findings += diagnosis.of_teacher(
                job, scores["teacher"], scores["baseline"], self._only_guide
            )

    def train_student(self, seed: Seed, folder: str) -> tuple[Lesson, float]:
        job = self._job_for(seed=seed.number, recipe=self.recipes[folder])
        lesson = distillation(job, build(job, "student"), self.teacher)
        return lesson, self._train(job, lesson, seed, "student", folder)

    def _train(self, job: Job[Any], lesson: Lesson, seed: Seed, role: str, folder: str) -> float:
        label = folder.capitalize() + (f", seed {seed.number}" if job.settings.seeds > 1 else "")
        seconds = fit(job, lesson, seed.folder / folder, label)
        seed.evidence.score(role, lesson.model, seed.folder / folder / WEIGHTS_FILE, seconds)
        return seconds

    def _job_for(self, **changes: Any) -> Job[StudySettings]:
        return replace(self.job, settings=self.job.settings.model_copy(update=changes))

    def _tuning(self, member: teachers.Member) -> Lesson:
        return supervised(member.job, member.model, self.job.settings.teacher_epochs)

    def _tuning_steps(self, member: teachers.Member) -> int | None:
        return member.job.steps(self.job.settings.teacher_epochs) if member.needs_tuning else None

    def _previews(self, student: Model) -> dict[str, Lesson]:
        """They are never trained, so they can share one student."""
        teacher = copy.deepcopy(self.teacher)
        return {
            folder: distillation(self._job_for(recipe=recipe), student, teacher)
            for folder, recipe in self.recipes.items()
        }

    def _training_seconds(self, teaching: list[Pace], learning: Pace, previews: dict[str, Lesson]) -> float:
        job = self.job
        lessons = {"baseline": supervised(job, learning.model, job.settings.epochs), **previews}
        return sum(
            pace.training(self._tuning(member))
            for member, pace in zip(self._members, teaching, strict=True)
            if member.needs_tuning and not is_finished(member.folder)
        ) + sum(
            learning.training(lesson) * left
            for folder, lesson in lessons.items()
            if (left := sum(not is_finished(seed.folder / folder) for seed in self.seeds()))
        )

    def _stretch(self, factor: float) -> None:
        settings = self.job.settings
        lengths = {
            key: float(f"{factor * getattr(settings, key):.3g}") for key in ("epochs", "teacher_epochs")
        }
        self.job.settings = settings.model_copy(update=lengths)


def _affordable(minutes: float, other_seconds: float) -> float:
    left, least = 60 * minutes - other_seconds, _LEAST_TRAINING * 60 * minutes
    if left < least:
        warn(f"Scoring and export alone take about {other_seconds / 60:.1f} minutes, so this will overrun.")
    return max(left, least)
