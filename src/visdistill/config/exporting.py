"""The settings of an export, shared by `export` and `run`."""

from pydantic import NonNegativeFloat

from visdistill.config.reading import Schema


class Exporting(Schema):
    int8: bool | None = None
    """Also write model.int8.onnx, with sensitive layers kept in float. `run` does by default."""
    qat: bool | None = None
    """Fine-tune for int8 under the teacher. By default `run` does if calibration misses --max-drop."""
    max_drop: NonNegativeFloat | None = None
    """Points that int8 may lose against fp32. Default: 0.5; for detection 1."""
