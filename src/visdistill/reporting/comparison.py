"""Ranking the recipes of a comparison, and writing its files."""

import math
from pathlib import Path

from visdistill.console import say
from visdistill.reporting.gains import gain_over_seeds
from visdistill.reporting.page import write_page
from visdistill.reporting.records import Comparison, RecipeRecord
from visdistill.reporting.terminal import show_comparison
from visdistill.reporting.verdict import pair_of


def write_comparison(out: Path, comparison: Comparison) -> Comparison:
    """Writes comparison.json and report.html into `out` and shows the table. Returns it in rank order."""

    def score(row: RecipeRecord) -> float:
        found = pair_of(comparison, row)[1]
        return -math.inf if found is None else found

    rows = [row.model_copy(update={"seed_gain": gain_over_seeds(row.seeds)}) for row in comparison.recipes]
    ranked = comparison.model_copy(update={"recipes": sorted(rows, key=score, reverse=True)})
    ranked.write(out)
    write_ranking(ranked, out / "report.html")
    show_comparison(ranked)
    say(f"Report: {out / 'report.html'}")
    return ranked


def write_ranking(comparison: Comparison, page: Path) -> None:
    write_page(page, "ranking.html", comparison=comparison)
