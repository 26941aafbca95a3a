"""The settings of the `export` command."""

from visdistill.config.budgets import Budgets
from visdistill.config.exporting import Exporting
from visdistill.config.settings import Opening
from visdistill.config.values import Text


class ExportSettings(Budgets, Exporting, Opening):
    teacher: Text | None = None
    """A trained MODEL that teaches during --qat, and that the bill compares with."""
