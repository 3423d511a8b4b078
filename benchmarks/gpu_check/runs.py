"""Runs of the Trainer that several groups make: an unbroken one and its resumes, and one that may not wait."""

import hashlib
import json
import math
import warnings
from functools import partial

import torch
from common import BARE
from pytorch_lightning.callbacks import Checkpoint, LambdaCallback

from restrike import ResumeWarning, Trainer, seed_everything
from restrike.plugins.tensors import whole

# Numbers of batches done. In epochs of 8 batches: half of an accumulation, an epoch's last batch, and the second epoch.
SAVES = (3, 8, 11)


class Watcher(Checkpoint):
    """Notes each batch's loss and each epoch's metrics, and saves after the batches that are due."""

    def __init__(self, folder=None, due=()):
        self.folder, self.due, self.trace, self.saves = folder, due, [], {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.trace.append([f"the loss of epoch {trainer.current_epoch}, batch {batch_idx}", float(outputs["loss"])])
        if (done := trainer.current_epoch * trainer.num_training_batches + batch_idx + 1) in self.due:
            trainer.save_checkpoint(path := self.folder / f"{done}.ckpt")
            self.saves[str(path)] = [len(self.trace), _digest(module)]

    def on_train_epoch_end(self, trainer, module):
        metrics = sorted(trainer.callback_metrics.items())
        self.trace.extend([f"{name} after epoch {trainer.current_epoch}", float(value)] for name, value in metrics)


def _digest(module):
    weights = (whole(value).cpu().contiguous().flatten().view(torch.uint8) for value in module.state_dict().values())
    return hashlib.sha256(b"".join(value.numpy().tobytes() for value in weights)).hexdigest()[:16]


def _fit(setting, make, watcher, path=None):
    seed_everything(1 if path in (None, "auto") else 2)  # a resume must not depend on its process's seed
    module, loaders, flags = make()
    flags = {**BARE, **setting.hardware, "enable_checkpointing": True, "deterministic": True, **flags}
    flags |= {"callbacks": [*flags.get("callbacks", []), watcher], "default_root_dir": watcher.folder}
    trainer = Trainer(max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1, **flags)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        trainer.fit(module, *loaders, ckpt_path=path)
    watcher.trace.append(["the final weights", _digest(module)])
    return trainer


def resumes(setting, name, make):
    """The first process makes the unbroken run, and the second resumes from each of its saves.

    `make()` gives a module, its loaders and further arguments of the Trainer.
    """
    folder = setting.folder / hashlib.sha256(name.encode()).hexdigest()[:12]
    if not setting.resuming:
        watcher = Watcher(folder, setting.size(SAVES, SAVES[-1:]))
        trainer = _fit(setting, make, watcher, "auto")  # under which the steps after a save are noted, as in a real job
        trainer.save_checkpoint(folder / "final.ckpt")  # the module is back on the CPU by now
        assert len(watcher.saves) == len(watcher.due), f"It saved {len(watcher.saves)} times."
        assert all(math.isfinite(value) for _, value in watcher.trace[:-1]), f"It diverged: {watcher.trace}"
        assert watcher.trace[-1][1] not in [digest for _, digest in watcher.saves.values()], "It did not train."
        (folder / f"{trainer.global_rank}.json").write_text(json.dumps([watcher.trace, watcher.saves]))
        return None
    trace, saves = json.loads((folder / f"{setting.rank}.json").read_text())
    for path, (done, _) in saves.items():
        _fit(setting, make, resumed := Watcher(), path)
        if resumed.trace != trace[done:]:
            pairs = zip([*resumed.trace, None], [*trace[done:], None], strict=False)
            ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
            raise AssertionError(f"Resumed, it has {ours}; unbroken, {theirs}.{_control(setting, make, trace)}")
    return f"bit for bit from {len(saves)} save(s), in a new process"


def _control(setting, make, trace):
    if setting.ranks > 1:  # the other ranks may not have come here
        return ""
    _fit(setting, make, again := Watcher())
    return " Two unbroken runs agree." if again.trace == trace else " Two unbroken runs differ too, so a kernel varies."


def resume_checks(setting, makers):
    return {name: partial(resumes, setting, name, make) for name, make in makers.items()}


def never_waits(setting, module, data):
    """From the third batch to the seventh, torch raises at any call that makes the host wait for the GPU."""
    watched = []

    def switch(trainer, module, outputs, batch, batch_idx):
        watched.append({value.device.type for value in batch.values()})
        set_mode("error" if 2 <= batch_idx < 6 else "default")

    set_mode = torch.cuda.set_sync_debug_mode if setting.on_gpu else lambda mode: None
    flags = {**BARE, **setting.hardware, "callbacks": [LambdaCallback(on_train_batch_end=switch)]}
    try:
        Trainer(max_epochs=1, limit_val_batches=0, **flags).fit(module, data)
    finally:
        set_mode("default")
    assert watched == [{setting.device}] * 8, f"The batches were on {watched}."
    return "no wait in 4 steps"
