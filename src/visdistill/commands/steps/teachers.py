"""Deciding whether a teacher can teach as it is."""

from visdistill.commands.steps.building import answer_for, build, is_model_folder, predictor_for
from visdistill.commands.steps.job import Job
from visdistill.config.settings import DistillSettings
from visdistill.console import say, warn
from visdistill.errors import UserError, suggest
from visdistill.models.model import Model
from visdistill.structures import Scores
from visdistill.training.evaluation import evaluate, spread

_TRIAL_IMAGES = 100
_NEAR_CHANCE = 1.5


def as_given(job: Job[DistillSettings]) -> Model:
    """The teacher with its own head, answering for those of the data's classes that it knows."""
    teacher = build(job, "teacher", keep_head=True).eval()
    answer_for(teacher, job.data.classes, job.settings.class_map)
    return teacher


def fits(job: Job[DistillSettings], teacher: Model) -> bool:
    """Whether `run` can skip fine-tuning. Training images decide, so the scored split chooses nothing."""
    subset = teacher.card.subset
    if not teacher.trained or (subset is not None and len(subset) < len(job.data.classes)):
        return False
    if is_model_folder(job.spec("teacher")):
        return True
    scores = evaluate(job.task, predictor_for(teacher, job.data), spread(job.labelled, _TRIAL_IMAGES))
    ready = scores.score >= job.task.ready_score
    say(
        f"The teacher knows these classes, and scores {scores.score:.1f} {scores.metric} on training images: "
        f"{'it teaches as it is' if ready else 'it will be fine-tuned'}."
    )
    return ready


def require_knowledge(job: Job[DistillSettings], teacher: Model) -> None:
    """Refuses a teacher whose answers would be noise."""
    name = job.settings.teacher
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


def doubts(job: Job[DistillSettings], teacher: Scores, baseline: Scores | None = None) -> list[str]:
    """Says, before distilling, what speaks against this teacher."""
    found = []
    if teacher.score <= min(_NEAR_CHANCE * job.task.chance(job.data), job.task.chance(job.data) + 10):
        found.append(
            f"The teacher scores {teacher.score:.1f} {teacher.metric}, which is near chance. Likely causes: "
            "untrained or wrong weights, another class order, or other bands or normalisation than it "
            "learned with."
        )
    elif baseline and teacher.score <= baseline.score:
        found.append(
            f"The teacher ({teacher.score:.1f} {teacher.metric}) is no better than the baseline "
            f"({baseline.score:.1f}), so it has little to teach. It is likely under-trained or too small: "
            "try more --teacher-epochs or a larger --teacher."
        )
    for doubt in found:
        warn(doubt)
    return found


def caveats(job: Job[DistillSettings], teacher: Model) -> list[str]:
    if teacher.card.subset is None or is_model_folder(job.spec("teacher")):
        return []
    return [
        f"The teacher was not fine-tuned: it answers for {len(teacher.card.subset)} of its own "
        f"{len(teacher.card.classes):,} classes. If these images come from the data that it or the "
        f"student was "
        "pretrained on, the models have seen them, and the scores are optimistic."
    ]
