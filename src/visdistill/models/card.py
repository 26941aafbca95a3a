"""What `model.json` records: all that is needed to rebuild a model and feed it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from visdistill.structures import Size, TaskName


class ModelCard(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    architecture: str
    """The MODEL string in its full form, such as `deeplabv3plus/resnet50`."""
    options: dict[str, Any] = {}
    """Every setting of the architecture that a later change of defaults could alter."""
    task: TaskName
    classes: list[str]
    class_ids: list[int]
    """What the user's files call each class: category ids, or mask values."""
    subset: dict[str, list[int]] | None = None
    """For a model that is used for other classes than its own: each of those, as indices into `classes`."""
    bands: list[str]
    eight_bit: bool = True
    """Whether it learned from pixels of 0 to 255. Images of another depth would be misread."""
    mean: list[float]
    """Per band, in raw pixel units."""
    std: list[float]
    input_size: Size
    """Classifiers and detectors resize every image to this. For a segmenter it is the training crop."""
    max_side: int | None = None
    """A segmenter that learned from shrunk photos wants their longer side shrunk to this."""
