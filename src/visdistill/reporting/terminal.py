"""The records as terminal tables."""

from visdistill.console import say, table
from visdistill.reporting import bill, tables, verdict, wording
from visdistill.reporting.records import Comparison, Results


def show_results(results: Results) -> None:
    """The evidence, and then the bill. The verdict is left to the command, which ends on it."""
    if gains := tables.gain_rows(results):
        table(
            (wording.metric_name(results.metric), "baseline", "student", "gain", "95% interval"),
            [(row.title, *row.cells()) for row in gains],
        )
    scores = [wording.percent(model.score) for model in results.models.values()]
    table(
        ("", *results.models),
        [
            (f"{wording.metric_name(results.metric)} on {results.split}", *scores),
            *((title, *cells) for title, cells in tables.cost_rows(results).items()),
        ],
    )
    for line in (bill.conditions(results), bill.quantisation(results), bill.shipment(results)):
        if line:
            say(line)
    if results.budgets:
        table(("budget", "limit", "measured", ""), map(tables.budget_cells, results.budgets))


def show_comparison(comparison: Comparison) -> None:
    header, rows = tables.ranking(comparison)
    table(header, rows)
    for row in comparison.recipes:
        if row.failure:
            say(f"{row.recipe} failed: {row.failure}")
    for line in (verdict.standard(comparison), verdict.winner(comparison), *comparison.notes):
        say(line)
