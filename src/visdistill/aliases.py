"""Type names that the command line needs before torch is imported."""

from typing import Literal, TypeAlias

TaskName: TypeAlias = Literal["classification", "segmentation", "detection"]
Size: TypeAlias = tuple[int, int]
"""Height and width."""
