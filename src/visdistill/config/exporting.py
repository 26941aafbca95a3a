"""The settings of an export, shared by `export` and `run`."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationInfo, field_validator

from visdistill.config.reading import Schema
from visdistill.config.values import SizeText


class Exporting(Schema):
    int8: bool | None = None
    """Also write model.int8.onnx, with sensitive layers kept in float. `run` does by default."""
    qat: bool | None = None
    """Fine-tune for int8 under the teacher. By default `run` does if calibration misses --max-drop."""
    qat_epochs: PositiveFloat | None = None
    """Epochs of that fine-tuning. Default: an eighth of those of training."""
    max_drop: NonNegativeFloat | None = None
    """Points that int8 may lose against fp32. Default: 0.5; for detection 1."""
    shape: SizeText | None = None
    """HxW: the ONNX files take one image of exactly this size. Default: any batch and any size."""
    opset: Annotated[int, Field(ge=13)] = 18
    """The ONNX operator set, from 13. Default: 18."""

    @field_validator("qat")
    @classmethod
    def _needs_int8(cls, qat: bool | None, earlier: ValidationInfo) -> bool | None:
        if qat and earlier.data.get("int8") is False:
            raise ValueError("--qat makes an int8 file, and --no-int8 asks for none. Leave one out.")
        return qat
