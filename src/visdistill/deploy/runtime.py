"""onnxruntime, imported with its usage reporting off."""

from visdistill.deploy.stopwatch import onnxruntime

__all__ = ["onnxruntime"]
