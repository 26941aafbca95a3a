"""The teacher, or several that teach as one: as they are, or after fine-tuning."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from visdistill.commands.steps.building import answer_for, build, is_model_folder, predictor_for
from visdistill.commands.steps.job import Job
from visdistill.config.settings import DistillSettings
from visdistill.console import say
from visdistill.data.catalog import Item
from visdistill.errors import UserError, suggest
from visdistill.models.ensemble import Ensemble
from visdistill.models.model import Model
from visdistill.reporting.wording import metric_name
from visdistill.training.evaluation import evaluate, spread

_TRIAL_IMAGES = 100


@dataclass
class Member:
    """One of a run's teachers."""

    job: Job[Any]
    """As if it were the only one."""
    model: Model
    folder: Path
    needs_tuning: bool


def as_given(job: Job[DistillSettings]) -> Model:
    """The teacher with its own head, answering for those of the data's classes that it knows."""
    return together([_with_own_head(single) for _, single in _singly(job)])


def recruited(job: Job[DistillSettings], labelled: list[Item]) -> list[Member]:
    """The teachers of a run. One that does not fit the data gets a new head, to be trained on `labelled`."""
    members = []
    for key, single in _singly(job):
        model = _with_own_head(single)
        members.append(
            Member(replace(single, labelled=labelled), model, job.out / key, not _fits(single, model))
        )
    # Logits can be averaged only over the same classes, and the data's are those that all can learn.
    alike = not any(member.needs_tuning for member in members) and _agree([m.model for m in members])
    for member in members:
        if member.needs_tuning or not (alike or member.model.card.classes == job.data.classes):
            member.model, member.needs_tuning = build(member.job, "teacher"), True
    return members


def together(models: list[Model]) -> Model:
    if not _agree(models):
        raise UserError(
            "The teachers have different classes, or another order of them, so their answers cannot be "
            "averaged. Train them on this data first, or use `visdistill run`, which does."
        )
    return models[0] if len(models) == 1 else Ensemble(models)


def require_knowledge(job: Job[DistillSettings], teacher: Model) -> None:
    """Refuses a teacher whose answers would be noise."""
    name = " or ".join([job.settings.teacher, *job.settings.co_teachers])
    if not teacher.trained and job.settings.teacher_weights != "none":
        raise UserError(
            f"The teacher {name} has an untrained head. Train it first with `visdistill train`, give its "
            "checkpoint with --teacher-weights, or use `visdistill run`, which fine-tunes it."
        )
    if teacher.card.subset == {}:
        first = job.data.classes[0]
        raise UserError(
            f"The teacher {name} knows none of the data's classes. Pair them with --class-map "
            f"{first}=ITS_NAME, "
            f"or use `visdistill run`, which fine-tunes it. {suggest(first, teacher.card.classes)}"
        )


def caveats(job: Job[DistillSettings], teacher: Model) -> list[str]:
    if teacher.card.subset is None or is_model_folder(job.spec("teacher")):
        return []
    return [
        f"The teacher was not fine-tuned: it answers for {len(teacher.card.subset)} of its own "
        f"{len(teacher.card.classes):,} classes. If these images come from the data that it or the "
        "student was pretrained on, the models have seen them, and the scores are optimistic."
    ]


def _singly(job: Job[DistillSettings]) -> Iterator[tuple[str, Job[DistillSettings]]]:
    for key, name in job.settings.teachers().items():
        settings = job.settings.model_copy(update={"teacher": name})
        modules = {"teacher": job.modules[key]} if key in job.modules else {}
        yield key, replace(job, settings=settings, modules=modules)


def _with_own_head(job: Job[DistillSettings]) -> Model:
    teacher = build(job, "teacher", keep_head=True).eval()
    answer_for(teacher, job.data.classes, job.settings.class_map)
    return teacher


def _agree(models: list[Model]) -> bool:
    first = models[0].card
    return all((model.card.classes, model.card.subset) == (first.classes, first.subset) for model in models)


def _fits(job: Job[DistillSettings], teacher: Model) -> bool:
    """Whether fine-tuning can be skipped. Training images decide, so the scored split chooses nothing."""
    subset = teacher.card.subset
    if not teacher.trained or (subset is not None and len(subset) < len(job.data.classes)):
        return False
    if is_model_folder(job.spec("teacher")):
        return True
    scores = evaluate(job.task, predictor_for(teacher, job.data), spread(job.labelled, _TRIAL_IMAGES))
    ready = scores.score >= job.task.ready_score
    say(
        f"The teacher knows these classes, and scores {scores.score:.1f} {metric_name(scores.metric)} on "
        f"training images: {'it teaches as it is' if ready else 'it will be fine-tuned'}."
    )
    return ready
