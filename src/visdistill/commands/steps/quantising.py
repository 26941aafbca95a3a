"""From the fp32 file to an int8 one: by calibration and, where that is not enough, by fine-tuning."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from visdistill.commands.steps.building import predictor_for
from visdistill.commands.steps.fitting import fit
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import distillation
from visdistill.commands.steps.trial_images import TrialImages, views
from visdistill.config.exporting import Exporting
from visdistill.config.recipe import Recipe
from visdistill.console import say, warn
from visdistill.data.catalog import Catalog, Item
from visdistill.deploy.int8.search import Candidate, Search
from visdistill.deploy.int8.simulation import Simulation
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.models.model import Model
from visdistill.reporting.records import QuantisationRecord
from visdistill.reporting.wording import signed
from visdistill.tasks import TASKS
from visdistill.training.evaluation import evaluate, scored_split

Tutor: TypeAlias = tuple[Job[Any], Model]
"""A job whose data and settings fine-tuning takes, and its teacher."""

WORKSHOP = ".qat"
_AMBITION = 2
"""Fine-tuning starts with the layers that would suit a budget so many times as large."""
_SHARE_OF_EPOCHS = 1 / 8
_LEARNING_RATE = 1e-5


class Quantising:
    def __init__(self, model: Model, fp32: Path, data: Catalog, images: TrialImages) -> None:
        self.model, self.data, self.images = model, data, images
        opened = OnnxModel(fp32, data.bands)
        self.search = Search(
            opened,
            views(images.calibration, opened),
            views(images.search, opened),
            lambda candidate: self._score(candidate, images.search),
        )

    def best(
        self, settings: Exporting, tutor: Tutor | None, folder: Path
    ) -> tuple[bytes, QuantisationRecord]:
        """The int8 file's content. Fine-tuning keeps its checkpoints in `folder`, and continues from them."""
        budget = self.search.gauge.budget if settings.max_drop is None else settings.max_drop
        chosen, simulated = self.search.within(budget), None
        self._tell("Calibration", chosen)
        if tutor and (settings.qat or (settings.qat is None and chosen.drop > budget)):
            tuned, score = self._fine_tuned(tutor, settings, budget, folder)
            if (tuned.drop, -len(tuned.scheme.int8)) < (chosen.drop, -len(chosen.scheme.int8)):
                chosen, simulated = tuned, score
            else:
                say("Fine-tuning did not beat calibration there, so the calibrated file is kept.")
        if chosen.drop > budget:
            remedy = "Raise --max-drop" if tutor else "Try --qat with a --teacher, raise --max-drop"
            warn(
                f"int8 misses its budget: it loses {chosen.drop:.2f} points, and {budget:g} are allowed. "
                f"{remedy}, or ship model.onnx."
            )
        layers = chosen.scheme.layout.layers
        return chosen.content, QuantisationRecord(
            method="calibration" if simulated is None else "qat",
            budget=budget,
            explicit_budget=settings.max_drop is not None,
            search_split=self.images.search_split,
            search_images=len(self.images.search),
            search_drop=chosen.drop,
            layers=len(layers),
            float_layers=[layers[weight].name for weight in chosen.scheme.floats],
            simulated_score=simulated,
        )

    def fine_tune(self, tutor: Tutor, epochs: float | None, budget: float, folder: Path) -> Simulation:
        job, teacher = tutor
        simulation = Simulation(
            self.model, self.search.steady(_AMBITION * budget), self.search.views[0].pixels
        )
        changes = {
            "recipe": Recipe(name="qat", terms=[{**job.task.output_term, "weight": 1}]),
            "epochs": epochs or _SHARE_OF_EPOCHS * job.settings.epochs,
            "optimizer": "adamw",
            **dict.fromkeys(
                ("learning_rate", "encoder_learning_rate", "delicate_learning_rate"), _LEARNING_RATE
            ),
            "weight_decay": 0,
            "cache": "off",
            "activation_checkpointing": False,
        }
        # It must not learn the images on which it is then compared with calibration.
        job = replace(
            job,
            settings=job.settings.model_copy(update=changes),
            labelled=self.images.unsearched(job.labelled) or job.labelled,
            unlabelled=self.images.unsearched(job.unlabelled),
        )
        fit(job, distillation(job, simulation.model, teacher), folder, "Fine-tuning for int8")
        return simulation

    def _fine_tuned(
        self, tutor: Tutor, settings: Exporting, budget: float, folder: Path
    ) -> tuple[Candidate, float]:
        """The candidate, and the score of its simulation on the reported split, which chooses nothing."""
        simulation = self.fine_tune(tutor, settings.qat_epochs, budget, folder)
        tuned = self.search.judged(simulation.learned())
        self._tell("Fine-tuning", tuned)
        split = scored_split(self.data)
        simulated, exported = (
            self._score(model, self.data.splits[split])
            for model in (simulation.model, self.search.opened(tuned.content))
        )
        say(f"On {split}, its simulation scores {simulated:.2f}, and its exported graph {exported:.2f}.")
        return tuned, simulated

    def _score(self, model: Model | OnnxModel, items: list[Item]) -> float:
        return evaluate(TASKS[self.data.task], predictor_for(model, self.data), items).score

    def _tell(self, method: str, candidate: Candidate) -> None:
        scheme, images = candidate.scheme, self.images
        say(
            f"{method}: {len(scheme.int8)} of {len(scheme.layout.layers)} layers compute in int8. The score "
            f"changes by {signed(-candidate.drop, 2)} "
            f"on {len(images.search)} {images.search_split} images."
        )


def clear_workshop(out: Path) -> None:
    shutil.rmtree(out / WORKSHOP, ignore_errors=True)
