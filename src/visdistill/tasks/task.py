"""All that differs between classification, segmentation and detection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

from torch import Tensor

from visdistill.data.catalog import Catalog, Item, Sample
from visdistill.data.images import ImageItem
from visdistill.data.views.geometry import Placement
from visdistill.data.views.mixing import Mix
from visdistill.models.card import ModelCard
from visdistill.models.model import Model
from visdistill.structures import Scores, Signals, Size, Targets, TaskName, Window
from visdistill.tasks.drift import Gauge

Hardware: TypeAlias = Literal["gpu", "cpu", "slow_cpu"]
"""`slow_cpu` is a processor without bf16 instructions."""

ENCODERS_BEST_FIRST = ("efficientnet_b0", "mobilenetv3_large_100", "resnet18", "mobilenetv3_small_100")
"""Students to choose from under a budget, by their published ImageNet accuracy."""


@dataclass(frozen=True)
class Predictor:
    """A PyTorch or ONNX model, ready to answer for some list of classes."""

    run: Callable[[Tensor], Any]
    """Raw B×C×H×W pixels to logits or `Detections`."""
    card: ModelCard
    classes: list[str]
    class_ids: list[int]
    flip: bool = False
    scales: tuple[float, ...] = (1.0,)
    window: Size | None = None


class Piece(NamedTuple):
    """The answer for an image, or for one block of a scene that is too large to hold."""

    item: Item
    window: Window
    sample: Sample
    prediction: Any
    """K probabilities, an H×W map of class indices, or `Boxes`."""


class Scorer(Protocol):
    def update(self, prediction: Any, target: Any) -> None: ...

    def absorb(self, other: Self) -> None: ...

    def result(self) -> Scores: ...


class Task(ABC):
    name: TaskName
    scorer: Callable[[list[str]], Scorer]
    ready_score: float
    """A ready-made teacher that scores this on the training images needs no fine-tuning."""
    ready_size: Size
    """The input size for a ready-made model."""
    gauge: Gauge
    output_term: Mapping[str, Any]
    """A recipe's term on the outputs alone. It suits any pair of models, and has no adapter to learn."""
    outputs: tuple[str, ...] = ("logits",)
    """The names of an exported file's outputs."""
    raw_outputs: tuple[str, ...] = ()
    """Their names when post-processing is left out, if the task has any."""
    averages: tuple[str, ...] = ()
    """Which of a predictor's `flip`, `scales` and `window` the task can use."""
    blends: bool = False
    """Whether the labels of two blended images can be blended too."""
    epochs_a_view: int = 3
    """How often the `views` cache repeats each view by default."""
    dense: bool = False
    """Whether labels and logits are maps, which can be cut into tiles and warped."""

    @abstractmethod
    def defaults(self, data: Catalog, hardware: Hardware) -> dict[str, Any]:
        """Settings that suit the data and the hardware.

        `steps` and `teacher_steps` stand for the epochs; `students` are the candidates under a budget.
        """

    def default_recipe(self, guided: bool, hardware: Hardware, needs_answers: bool) -> str:
        """For a teacher with or without a guide. Unlabelled images and averaged teachers need its answers."""
        return self.name

    def inference_size(self, size: Size, card: ModelCard) -> Size:
        """The size at which the model answers for an image of this size."""
        return card.input_size

    @abstractmethod
    def working_size(self, size: Size, view: Size, max_side: int | None) -> Size:
        """The size at which an image is held for drawing views of size `view`."""

    @abstractmethod
    def place(
        self, samples: list[Sample], placements: list[Placement], valid: Tensor, classes: int
    ) -> Targets:
        """The samples' labels in their views, whose real pixels are the B×H×W `valid`."""

    @abstractmethod
    def mix(self, targets: Any, mix: Mix) -> Targets: ...

    @abstractmethod
    def loss(self, model: Model, signals: Signals, targets: Any) -> Tensor: ...

    @abstractmethod
    def regroup(self, output: Any, sets: list[list[int]]) -> Any:
        """A model's output for other classes, each a set of its own. An empty set is never predicted."""

    @abstractmethod
    def predict(self, predictor: Predictor, items: Iterable[Item]) -> Iterator[Piece]: ...

    @abstractmethod
    def example(self, item: Item, card: ModelCard) -> Tensor:
        """A 1×C×H×W input as `predict` would give it to the model, for timing and for checking an export."""

    @abstractmethod
    def drawable(self, prediction: Any) -> Any:
        """What a person should be shown of a prediction, in the form of a label."""

    @abstractmethod
    def files(self, items: list[ImageItem], out: Path) -> list[Path]:
        """What `write` will write for these images."""

    @abstractmethod
    def write(self, pieces: Iterable[Piece], predictor: Predictor, out: Path, label_ids: bool) -> None:
        """Saves predictions in the task's format."""

    def difference(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
        """How far two runtimes' outputs are apart, as a share of their range."""
        return max(
            float((ours - theirs).abs().max() / ours.abs().max().clamp(min=1))
            if ours.shape == theirs.shape
            else 1
            for ours, theirs in zip(expected, found, strict=True)
        )

    def chance(self, data: Catalog) -> float:
        """About what a model that knows nothing scores."""
        return 100 / len(data.classes)
