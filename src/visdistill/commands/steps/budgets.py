"""Turning a missed budget into a failed command."""

from visdistill.errors import UserError
from visdistill.reporting.records import BudgetRecord, Results
from visdistill.reporting.tables import budget_cells


def require_budgets(results: Results) -> None:
    """Call it last, when everything has been written."""
    if missed := misses(results.budgets):
        raise UserError(
            f"Over budget: {missed}. Every file was written. Raise it, or try another model or --size."
        )


def misses(budgets: list[BudgetRecord]) -> str:
    """Empty if all passed."""
    cells = (budget_cells(budget) for budget in budgets if not budget.passed)
    return "; ".join(f"{flag} allows {limit}, measured {value}" for flag, limit, value, _ in cells)
