"""Writing a model as an ONNX file that stands alone, and proving that it gives the same answers."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from onnx import ModelProto, checker, helper
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.export import Dim

from visdistill.console import warn
from visdistill.deploy.onnx_model import CARD_KEY, INPUT, OnnxModel
from visdistill.deploy.opsets import lower
from visdistill.deploy.streamlining import streamline
from visdistill.errors import UserError
from visdistill.models.bands import pick_bands
from visdistill.models.card import ModelCard
from visdistill.models.model import Model
from visdistill.models.resizing import resize
from visdistill.structures import Size
from visdistill.tasks import TASKS

_EXPORTERS_OPSET = 18
"""The oldest that PyTorch writes."""
_TOLERANCE = 1e-3
"""Of the output's range."""
_AWKWARD_SIZES = ((129, 191), (191, 129))
"""One more and one less than a multiple of every stride, so that a size which is rounded shows it."""


@dataclass(frozen=True)
class Form:
    """What kind of graph is wanted."""

    shape: Size | None = None
    """One image of exactly this size, instead of any batch and size."""
    opset: int = _EXPORTERS_OPSET
    raw: bool = False
    """Leave out a detector's non-maximum suppression."""


class _Graph(nn.Module):
    def __init__(self, model: Model, form: Form) -> None:
        super().__init__()
        self.card, self.form = model.card, form
        # ONNX has one memory layout. Another would be exported as index arithmetic after each pooling.
        self.model = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
        options = self.card.options | {"channels_last": False}
        self.model.card = self.card.model_copy(update={"options": options})
        self.model.autocast_dtype = None
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        output = getattr(self.model, "raw" if self.form.raw else "forward")(image)
        return (output,) if isinstance(output, Tensor) else tuple(output)


class _Mismatch(Exception):
    pass


def to_onnx(model: Model, examples: Sequence[Tensor], form: Form) -> ModelProto:
    """`examples` are real 1×C×H×W images, in the bands that the model is reading, to compare the graph on."""
    name = model.card.architecture
    picked = pick_bands(model.card.bands, model.incoming_bands)
    images = [image[:, picked] for image in examples]
    graph, free = _Graph(model, form), {0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}
    first, size = images[0], form.shape or images[0].shape[2:]
    pair = torch.cat([first, first.flip(-1)])
    if not form.shape:
        # Other batch sizes and shapes show whether the graph really took them as free.
        other = pair[..., : size[0] * 7 // 8, : size[1] * 5 // 8]
        try:
            return _convert(graph, free, [*images, other], [resize(first, odd) for odd in _AWKWARD_SIZES])
        except (torch.onnx.OnnxExporterError, _Mismatch):
            pass
    try:
        images = [resize(image, size) for image in images]
        converted = _convert(graph, {} if form.shape else {0: free[0]}, images, [])
    except (torch.onnx.OnnxExporterError, _Mismatch) as error:
        remedy = "" if form.opset == _EXPORTERS_OPSET else " Try it without --opset."
        raise UserError(f"{name} cannot be exported to ONNX: {error.__cause__ or error}{remedy}") from error
    if not form.shape:
        warn(f"{name} cannot be exported for any image size. The file takes {size[0]}x{size[1]}.")
    return converted


def _convert(graph: _Graph, free: dict[int, Dim], images: list[Tensor], awkward: list[Tensor]) -> ModelProto:
    task, form = TASKS[graph.card.task], graph.form
    with _quiet():
        program = torch.onnx.export(
            graph,
            (images[0].repeat(2 if free else 1, 1, 1, 1),),  # A batch of one is taken for a constant.
            input_names=[INPUT],
            output_names=task.raw_outputs if form.raw else task.outputs,
            opset_version=max(form.opset, _EXPORTERS_OPSET),
            dynamic_shapes=(free,),
            verbose=False,
        )
    assert program is not None
    # The exporter notes each node's Python source, with this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    model = program.model_proto
    helper.set_model_props(model, _metadata(graph.card))
    with _refused_as_mismatch():
        model = streamline(model, [images[0], *awkward])
    if form.opset < _EXPORTERS_OPSET:
        model = lower(model, form.opset)
    _compare(graph, model, images)
    return model


def _metadata(card: ModelCard) -> dict[str, str]:
    plain = card.model_dump(include={"task", "classes", "class_ids", "bands", "input_size", "max_side"})
    return {key: json.dumps(value) for key, value in plain.items()} | {CARD_KEY: card.model_dump_json()}


@torch.inference_mode()
def _compare(graph: _Graph, model: ModelProto, images: list[Tensor]) -> None:
    if {entry.domain: entry.version for entry in model.opset_import}[""] != graph.form.opset:
        raise _Mismatch(f"PyTorch cannot write opset {graph.form.opset}.")
    with _refused_as_mismatch():
        checker.check_model(model)
        answers = list(map(OnnxModel(Path("model.onnx"), draft=model.SerializeToString()).run, images))
    for image, found in zip(images, answers, strict=True):
        if not (difference := TASKS[graph.card.task].difference(graph(image), found)) <= _TOLERANCE:
            raise _Mismatch(f"its output differs from PyTorch's by {difference:.2g} of the range.")


@contextmanager
def _refused_as_mismatch() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class.
        raise _Mismatch(f"onnxruntime cannot run it: {error}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's advice is for those who write models, not for those who export one."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
