"""What the target device allows."""

from pydantic import PositiveFloat

from visdistill.config.reading import Schema


class Budgets(Schema):
    max_params: PositiveFloat | None = None
    """Most parameters of the shipped model."""
    max_latency_ms: PositiveFloat | None = None
    """Longest median time of the shipped file for one image, on this machine."""
    max_memory_mb: PositiveFloat | None = None
    """Most memory that the shipped file takes to load and run."""
