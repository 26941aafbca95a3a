"""Object detectors: one wrapper a family, behind one interface."""

from visdistill.models.detection.create import create_detector
from visdistill.models.detection.detector import Detector
from visdistill.models.detection.inheritance import inherit

__all__ = ["Detector", "create_detector", "inherit"]
