"""A callback that kills a rank of an unchanged script. Lightning finds it through an entry point."""

import os
import signal
import sys
from pathlib import Path

import pytorch_lightning as pl


class Killer(pl.Callback):
    """Notes the step of each start in KILLER_FOLDER/starts. Once, it kills the last rank at KILLER_STEP."""

    def __init__(self):
        self.folder, self.step = Path(os.environ["KILLER_FOLDER"]), int(os.environ["KILLER_STEP"])

    def on_train_start(self, trainer, module):
        if trainer.is_global_zero:
            with (self.folder / "starts").open("a") as file:
                print(trainer.global_step, file=file)

    def on_train_batch_start(self, trainer, *args):
        mark = self.folder / "killed"
        if (trainer.global_step, trainer.global_rank + 1) == (self.step, trainer.world_size) and not mark.exists():
            mark.touch()
            if "ray.train" in sys.modules:
                sys.modules["ray.train"].get_all_reported_checkpoints()  # waits until Ray has them
            os.kill(os.getpid(), signal.SIGKILL)


def install(folder, step):
    """Returns the variables for the script's environment."""
    (package := folder / "site/killer-0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: killer\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[pytorch_lightning.callbacks_factory]\nkiller = support.killer:Killer\n")
    path = [str(package.parent), str(Path(__file__).parents[1]), os.environ["PYTHONPATH"]]
    return {"PYTHONPATH": os.pathsep.join(path), "KILLER_FOLDER": str(folder), "KILLER_STEP": str(step)}
