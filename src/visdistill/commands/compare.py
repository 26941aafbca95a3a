"""Ranking several recipes under one teacher, against one baseline."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visdistill import ranks
from visdistill.commands.steps import teachers
from visdistill.commands.steps.claim import claimed
from visdistill.commands.steps.opening import Data
from visdistill.commands.steps.planning import image_counts, plan
from visdistill.commands.steps.study import Study
from visdistill.config.recipe import Recipe, read_recipe
from visdistill.config.settings import CompareSettings
from visdistill.console import warn
from visdistill.errors import UserError
from visdistill.faults import Fault
from visdistill.files import write_json
from visdistill.reporting.comparison import write_comparison
from visdistill.reporting.gains import gain_between
from visdistill.reporting.records import Comparison, RecipeRecord, SeedRecord

_RECIPE_FILE = "recipe.json"


def compare(
    data: Data,
    out: str | Path,
    *,
    recipes: str | Sequence[str | Path],
    config: str | Path | None = None,
    trust: Sequence[str] = (),
    **options: Any,
) -> Comparison:
    """Distils one student for each of `recipes`, names or files, into `out/recipes/NAME`, and ranks them.

    `options` are the fields of `CompareSettings`. Called again, also with more recipes, it continues.
    """
    if options.get("recipe"):
        raise UserError("`compare` takes --recipes, not --recipe.")
    with claimed(out):
        chosen = _by_folder(recipes.split(",") if isinstance(recipes, str) else recipes, Path(out))
        job = plan(CompareSettings, data, Path(out), config, trust, options)
        study = Study(job, chosen)
        study.plan()
        job.freeze()
        ranks.on_main(lambda: _remember(chosen, job.out))
        study.train_teacher()
        rows = _rows(study)
        notes = teachers.caveats(job, study.teacher) + study.findings
        if own := [recipe.name for recipe in chosen.values() if recipe.settings]:
            notes.append(
                f"The own training settings of {', '.join(own)} were left out, so that one baseline is fair "
                "to every recipe. Give such settings to all with --config."
            )
        return ranks.on_main(
            lambda: write_comparison(job.out, study.evidence.comparison(rows, notes, **image_counts(job)))
        )


def _by_folder(names: Sequence[str | Path], out: Path) -> dict[str, Recipe]:
    chosen: dict[str, Recipe] = {}
    for recipe in (read_recipe(str(name).strip()) for name in names):
        folder = "recipes/" + re.sub(r"[^\w-]", "_", recipe.name.lower() or "_")
        if folder in chosen:
            raise UserError(f"Two recipes are called {recipe.name}. Rename a file, or change its `name`.")
        stored = out / folder / _RECIPE_FILE
        if stored.exists() and json.loads(stored.read_bytes()) != recipe.model_dump(mode="json"):
            raise UserError(
                f"{out / folder} holds another recipe called {recipe.name}. Rename the new one, or choose "
                "another --out."
            )
        chosen[folder] = recipe
    if not chosen:
        raise UserError("Name at least one recipe: --recipes dist,cwd.")
    return chosen


def _remember(chosen: dict[str, Recipe], out: Path) -> None:
    for folder, recipe in chosen.items():
        write_json(out / folder / _RECIPE_FILE, recipe.model_dump(mode="json"))


def _rows(study: Study) -> list[RecipeRecord]:
    rows = {folder: RecipeRecord(recipe=recipe.name) for folder, recipe in study.recipes.items()}
    for seed in study.seeds():
        study.train_baseline(seed)
        for folder, row in rows.items():
            if row.failure:
                continue
            try:
                lesson, seconds = study.train_student(seed, folder)
            except Fault:
                raise
            except UserError as error:  # A recipe that diverges must not cost the others their results.
                warn(f"Recipe {row.recipe}: {error}")
                rows[folder] = RecipeRecord(recipe=row.recipe, failure=str(error))
                continue
            baseline, student = seed.evidence.scores["baseline"], seed.evidence.scores["student"]
            row.seeds.append(SeedRecord(seed=seed.number, baseline=baseline.score, student=student.score))
            if row.score is None:
                row.score, row.gain = student.score, gain_between(baseline, student)
                row.train_seconds, row.cache = seconds, lesson.cache_mode
    return list(rows.values())
