"""What each of two processes does. Starting them is slow, so one launch gathers all the evidence."""

import os
import signal
import sys
from contextlib import contextmanager
from dataclasses import replace

import torch
from safetensors.torch import load_file

import visdistill
from tests.training.lessons import TINY, lesson_for, train
from visdistill import ranks
from visdistill.commands.steps import job as job_module
from visdistill.commands.steps.building import predictor_for
from visdistill.commands.steps.fitting import trainer_for
from visdistill.training.evaluation import evaluate

LEARNED_PARTS = {
    "terms": [
        {"loss": "hint", "layers": ["middle"], "share": 0.2},
        {"loss": "pkd", "layers": ["last"]},
        {"loss": "cwd"},
        {"loss": "mgd", "layers": ["last"], "weight": 1e-3},
        {"loss": "holistic", "width": 4, "weight": 0.1},
    ]
}
# Views that reach beyond their image have unequal numbers of valid pixels.
PADDED = {"augmentation": {"zoom": [0.4, 1.0]}}
CASES = {
    "segmentation": ("segmentation", PADDED),
    "learned parts": ("segmentation", PADDED | {"recipe": LEARNED_PARTS, "activation_checkpointing": True}),
    "classification": ("classification", {"label_fraction": 0.5}),
    "detection": ("detection", {}),
}


def joint(first, second):
    fields = ("images", "targets", "valid", "teacher_images")
    pairs = {name: (getattr(first, name), getattr(second, name)) for name in fields}
    return replace(
        first, **{k: a + b if isinstance(a, list) else torch.cat([a, b]) for k, (a, b) in pairs.items()}
    )


def one_step(data, out, options, pick):
    job, lesson = lesson_for(data, out, cache="off", clip=1e9, **options)
    distiller, batches = lesson.distiller.train(), [lesson.batches[0], lesson.batches[1]]
    distiller.student.net.spare = torch.nn.Linear(2, 2)  # No loss reaches it.
    critics = [term.opponent for term in distiller.terms if hasattr(term, "opponent")]
    trainer_for(job, lesson).step(pick(batches), 0)
    return {
        "valid": [int(batch.valid.sum()) for batch in batches],
        "gradients": {name: weight.grad for name, weight in distiller.named_parameters()},
        "statistics": {name: value for name, value in distiller.named_buffers() if "running" in name},
        "critic": {
            index: state["momentum_buffer"]
            for _, optimizer in critics
            for index, state in optimizer.state_dict()["state"].items()
        },
    }


def steps_compared(data, out, options):
    together = one_step(data, out, options, lambda batches: batches[ranks.rank()])
    return together, ranks.on_main(lambda: one_step(data, out, options, lambda batches: joint(*batches)))


def scores_compared(data, out):
    job, lesson = lesson_for(data, out, cache="off")
    predictor, items = predictor_for(lesson.model.eval()), job.data.splits["val"]

    def scores():
        return [evaluate(job.task, predictor, some) for some in (items, items[:1])]

    return scores(), ranks.on_main(scores)


def failure_of(work):
    try:
        work()
    except BaseException as error:
        return type(error).__name__, str(error)
    return None


@contextmanager
def noting_writes(paths):
    def note(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if active and (writes or event in ("os.mkdir", "os.rename", "os.remove")):
            paths.add(str(arguments[1] if event == "os.rename" else arguments[0]))

    active = True
    sys.addaudithook(note)
    yield
    active = False


def second_only(step, action):
    return lambda done: action() if done == step and ranks.rank() == 1 else None


def gather_evidence(root, data):
    streets, found = data["segmentation"], {}
    for name, (task, options) in CASES.items():
        found[name] = steps_compared(data[task], root / "unused", options)
    found["scores"] = {task: scores_compared(folder, root / "unused") for task, folder in data.items()}

    options = {"recipe": LEARNED_PARTS, "accumulate": 2, "batch_size": 8, "epochs": 4}
    lesson = train(streets, root / "whole", **options)
    found["state"] = lesson.model.net.state_dict(), load_file(root / "whole/model.safetensors")
    terminate = second_only(2, lambda: signal.raise_signal(signal.SIGTERM))
    found["stopped"] = failure_of(lambda: train(streets, root / "broken", terminate, **options))
    found["resumed"] = []
    train(streets, root / "broken", found["resumed"].append, **options)

    found["error on main"] = failure_of(lambda: ranks.on_main(lambda: int("many")))
    found["uneven"] = failure_of(lambda: lesson_for(streets, root / "unused", batch_size=5))
    found["unlike"] = failure_of(lesson_for(streets, root / "unused", seed=ranks.rank())[0].freeze)
    job_module._SECONDS_TO_APPEAR = 0
    found["apart"] = failure_of(lesson_for(streets, root / f"machine{ranks.rank()}")[0].freeze)
    return found


def work(rank, port, root, data):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    sys.stderr = (root / f"{rank}.txt").open("w", buffering=1)
    with ranks.joined():
        found = gather_evidence(root, data)
    streets, found["written"] = data["segmentation"], set()
    with noting_writes(found["written"]):
        found["results"] = visdistill.distill(streets, root / "command", **TINY | {"teacher": root / "whole"})
    found["said"] = (root / f"{rank}.txt").read_text()
    torch.save(found, root / f"{rank}.pt")
    with ranks.joined():
        train(streets, root / "failing", second_only(1, lambda: 1 / 0))
