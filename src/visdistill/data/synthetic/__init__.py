"""Generated street scenes, for a demo that needs no download."""

from visdistill.data.synthetic.folders import write_demo_data

__all__ = ["write_demo_data"]
