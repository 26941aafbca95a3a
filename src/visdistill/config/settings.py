"""The settings of every command. Flags, `--config` files and Python keywords all come from these classes.

Where a field says "by task", its value here is only a placeholder for what `Task.defaults` chooses.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from visdistill.aliases import TaskName
from visdistill.config.budgets import Budgets
from visdistill.config.exporting import Exporting
from visdistill.config.reading import Schema
from visdistill.config.recipe import Recipe
from visdistill.config.values import ClassMap, Folder, Names, RecipeText, Scales, SizeText, Text
from visdistill.data.views.augmentation import Augmentation

MODEL_SETTINGS = ("model", "teacher", "student", "weights", "teacher_weights", "student_weights")
MACHINE_SETTINGS = {
    *("device", "workers", "cache_dir", "checkpoint_seconds", "activation_checkpointing", "accumulate"),
    *Exporting.model_fields,
    *Budgets.model_fields,
}
"""These may change when a run continues."""


class Common(Schema):
    task: TaskName | None = None
    """Only needed where the files or the model allow two tasks."""
    device: str = "auto"
    """auto (the default), cpu, cuda, cuda:1 or mps."""


class Training(Common):
    epochs: PositiveFloat = 1
    """Passes over the labelled images. By task, data and hardware."""
    batch_size: PositiveInt = 8
    """Labelled images in a step, over all processes. By task and hardware."""
    accumulate: PositiveInt = 1
    """Take each process's share of a step in this many parts, to save memory. Default: 1."""
    size: SizeText = (224, 224)
    """HxW: the training crop for segmentation, otherwise the input size. By task, data and hardware."""
    max_side: PositiveInt | None = None
    """Segmentation: shrink images whose longer side is above this. By data and hardware."""
    bands: Names | None = None
    """The bands that the model or student sees, by name or number from 1: red,green,blue. Default: all."""
    seed: NonNegativeInt = 0
    """Decides the starting weights, the order of images and their augmentation. Default: 0."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Default: auto, which is half precision for each model that gains from it."""
    label_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """Use the labels of this share of the training images, and treat the others as unlabelled."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """Default: adamw. sgd has momentum 0.9."""
    learning_rate: PositiveFloat = 1e-3
    """Peak rate of the new layers. By task."""
    encoder_learning_rate: NonNegativeFloat = 1e-3
    """Peak rate of the pretrained encoder. By task."""
    delicate_learning_rate: NonNegativeFloat = 1e-4
    """The same for encoders that need less: ViT, MiT, ConvNeXt, resnet50_coco. Default: 1e-4."""
    weight_decay: NonNegativeFloat = 0.01
    """Default: 0.01."""
    clip: PositiveFloat = 1
    """Largest norm of the gradient. Default: 1."""
    augmentation: Augmentation = Augmentation()
    """By task and recipe."""
    activation_checkpointing: bool = False
    """Save memory by computing the encoder twice."""
    checkpoint_seconds: NonNegativeFloat = 60
    """Time between checkpoints. Default: 60."""
    workers: NonNegativeInt | None = None
    """Loader processes. Default: none on a CPU, up to 8 for a GPU."""

    def models(self) -> dict[str, str]:
        """Every model and checkpoint that is named, by setting."""
        return {key: name for key in MODEL_SETTINGS if (name := getattr(self, key, None))}


class TrainSettings(Training):
    model: Text = ""
    """The MODEL to train. Default: the task's student."""
    weights: Text | None = None
    """A checkpoint file, or `none` for random weights. Default: pretrained."""


class DistillSettings(Training):
    teacher: Text = ""
    """The MODEL that teaches; given several times, an ensemble. `run` chooses one by task."""
    co_teachers: list[Text] = []
    """The teachers after the first, if `teacher` was a list."""
    student: Text = ""
    """The MODEL that learns. By task."""
    teacher_weights: Text | None = None
    """A checkpoint file, or `none` for random weights. Default: pretrained."""
    student_weights: Text | None = None
    """A checkpoint file, or `none` for random weights. Default: pretrained."""
    teacher_bands: Names | None = None
    """The bands that a new teacher sees. Default: all."""
    teacher_size: SizeText | None = None
    """HxW: the input size of a classifier or detector that teaches. Default: its own, or --size."""
    teacher_flip: bool = False
    """Average the teacher's answer with that for the mirrored image (segmentation and classification)."""
    teacher_scales: Scales = (1.0,)
    """Average the teacher's answers at these magnifications: 1,1.5 (segmentation)."""
    recipe: RecipeText = Recipe(terms=[])
    """A name from `visdistill recipes`, or a YAML file. By task, teacher and data."""
    class_map: ClassMap = {}
    """Your class=the teacher's, where the names differ: pedestrian=person,vehicle=car,vehicle=bus."""
    unlabelled: Folder | None = None
    """A folder of images without labels, for the teacher to teach on."""
    cache: Literal["auto", "off", "views", "warp"] = "auto"
    """How the teacher's outputs are kept. Default: auto, the fastest that suits the recipe and the disk."""
    cache_dir: Folder | None = None
    """Default: inside --out. Runs can share one."""
    views: PositiveFloat | None = None
    """Views of each image in the `views` cache. Default: a third of the epochs; for detection a quarter."""

    @model_validator(mode="before")
    @classmethod
    def _split_teachers(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "teacher" not in values:
            return values
        if isinstance(names := values["teacher"], list | tuple) and names:
            return values | {"teacher": names[0], "co_teachers": names[1:]}
        return {"co_teachers": []} | values  # So that one --teacher replaces all those of a file.

    @property
    def averages_answers(self) -> bool:
        return bool(self.co_teachers) or self.teacher_flip or self.teacher_scales != (1,)

    def teachers(self) -> dict[str, str]:
        return {teacher_key(index): name for index, name in enumerate([self.teacher, *self.co_teachers])}

    def models(self) -> dict[str, str]:
        return super().models() | (self.teachers() if self.teacher else {})


def teacher_key(index: int) -> str:
    """Also the name of its folder in a run."""
    return f"teacher_{index + 1}" if index else "teacher"


class StudySettings(DistillSettings):
    teacher_epochs: PositiveFloat = 1
    """Epochs of the teacher's fine-tuning. By task, data and hardware; follows --epochs if that is given."""
    seeds: PositiveInt = 1
    """Train baseline and student with this many seeds, from --seed on. May be raised on a finished run."""
    minutes: PositiveFloat | None = None
    """Choose --epochs and --teacher-epochs so that the whole command takes about this long."""


class RunSettings(Budgets, Exporting, StudySettings):
    pass


class CompareSettings(StudySettings):
    pass


class Opening(Common):
    weights: Text | None = None
    """A checkpoint file, for a MODEL that is a name and not a folder."""
    size: SizeText | None = None
    """HxW: the input size of such a classifier or detector. Default: its own."""
    class_map: ClassMap = {}
    """Your class=the model's, where the names differ: pedestrian=person."""


class Inference(Opening):
    flip: bool = False
    """Average with the mirrored image (segmentation and classification)."""
    scales: Scales = (1.0,)
    """Average over these magnifications: 0.75,1,1.25 (segmentation)."""
    window: SizeText | None = None
    """HxW: slide a window that overlaps by a third (segmentation). Default: only on large scenes."""
