"""Writing a model as an ONNX file that stands alone, and proving that it gives the same answers."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.export import Dim

from visdistill.console import warn
from visdistill.deploy.onnx_model import CARD_KEY, INPUT, OnnxModel
from visdistill.errors import UserError
from visdistill.files import atomic
from visdistill.models.bands import pick_bands
from visdistill.models.model import Model
from visdistill.tasks import TASKS

_OPSET = 18
_TOLERANCE = 1e-3
"""Of the output's range."""


class _Graph(nn.Module):
    def __init__(self, model: Model, method: str) -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        output = getattr(self.model, self.method)(image)
        return (output,) if isinstance(output, Tensor) else tuple(output)


def export_onnx(model: Model, path: Path, examples: Sequence[Tensor], raw: bool = False) -> None:
    """`examples` are real 1×C×H×W images, in the bands that the model is reading, to compare the file on."""
    task = TASKS[model.card.task]
    if raw and not task.raw_outputs:
        raise UserError(f"--raw is for detectors. A {task.name} model's output is raw already.")
    picked = pick_bands(model.card.bands, model.incoming_bands)
    examples = [image[:, picked] for image in examples]
    plain = copy.deepcopy(model).cpu().eval()
    plain.autocast_dtype = None
    plain.read_from(model.card.bands)
    graph = _Graph(plain, "raw" if raw else "forward").eval()
    names = task.raw_outputs if raw else task.outputs

    # A second batch size and shape show whether the graph really took them as free.
    first = examples[0]
    other = torch.cat([first, first.flip(-1)])[..., : first.shape[2] * 7 // 8, : first.shape[3] * 5 // 8]
    free = {0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}
    try:
        _write(graph, path, names, free, [*examples, other])
    except (torch.onnx.OnnxExporterError, _Mismatch):
        height, width = first.shape[2:]
        warn(
            f"{model.card.architecture} cannot be exported for any image size. The file takes "
            f"{height}x{width}."
        )
        try:
            _write(
                graph, path, names, {0: free[0]}, [image for image in examples if image.shape == first.shape]
            )
        except (torch.onnx.OnnxExporterError, _Mismatch) as error:
            raise UserError(
                f"{model.card.architecture} cannot be exported to ONNX: {error.__cause__ or error}"
            ) from error


class _Mismatch(Exception):
    pass


def _write(
    graph: _Graph, path: Path, names: Sequence[str], free: dict[int, Dim], images: list[Tensor]
) -> None:
    with _quiet():
        program = torch.onnx.export(
            graph,
            (images[0].repeat(2, 1, 1, 1),),  # A batch of one would be taken for a constant.
            input_names=[INPUT],
            output_names=names,
            opset_version=_OPSET,
            dynamic_shapes=(free,),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props[CARD_KEY] = graph.model.card.model_dump_json()
    # The exporter notes each node's Python source, with this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    with atomic(path) as partial:
        program.save(partial, external_data=False)
        _compare(graph, partial, images)


@torch.inference_mode()
def _compare(graph: _Graph, path: Path, images: list[Tensor]) -> None:
    try:
        answers = list(map(OnnxModel(path).run, images))
    except Exception as error:  # onnxruntime's errors share no base class.
        raise _Mismatch(f"onnxruntime cannot run it: {error}") from error
    for image, found in zip(images, answers, strict=True):
        if not (difference := TASKS[graph.model.card.task].difference(graph(image), found)) <= _TOLERANCE:
            raise _Mismatch(f"its output differs from PyTorch's by {difference:.2g} of the range.")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's advice is for those who write models, not for those who export one."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
