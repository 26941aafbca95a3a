"""An animation of a run's models over a folder of frames."""

from collections.abc import Sequence
from pathlib import Path

from visdistill.commands.steps.building import images_for, is_model_folder, predictor_for
from visdistill.commands.steps.pictures import ROLES, compare
from visdistill.console import say, track
from visdistill.data.drawing import save_gif, side_by_side
from visdistill.data.reading.text import natural
from visdistill.errors import UserError
from visdistill.models.folder import load_model
from visdistill.tasks import TASKS
from visdistill.training.evaluation import spread
from visdistill.training.hardware import choose_device, place

_PANEL_SIDE = 320


def animate(
    run: str | Path,
    frames: str | Path,
    out: str | Path,
    *,
    max_frames: int = 100,
    device: str = "auto",
    trust: Sequence[str] = (),
) -> Path:
    """Writes a GIF of input, baseline, student and teacher. A longer folder gives evenly spaced frames."""
    if missing := [role for role in ROLES if not is_model_folder(Path(run) / role)]:
        raise UserError(
            f"{run} has no {' or '.join(missing)}. Give the folder of a finished `visdistill run`."
        )
    models = {
        role: place(load_model(Path(run) / role, trust), choose_device(device)).eval() for role in ROLES
    }
    predictors = {role: predictor_for(model) for role, model in models.items()}
    in_order = sorted(images_for(models.values(), Path(frames)), key=lambda item: natural(item.name))
    items = spread(in_order, max_frames)
    if not items:
        raise UserError(f"--max-frames is {max_frames}. Give 1 or more.")
    pictures = []
    for item in track(items, "Animating", len(items)):
        pictures.append(
            side_by_side(
                compare(TASKS[models["student"].card.task], predictors, item, item.bands, _PANEL_SIDE)
            )
        )
    path = Path(out) if Path(out).suffix.lower() == ".gif" else Path(out) / "comparison.gif"
    save_gif(pictures, path)
    say(f"Wrote {len(pictures)} frames to {path}.")
    return path
