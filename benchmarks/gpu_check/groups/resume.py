"""Exact resume on one GPU."""

from functools import partial

import torch
from gpu_check import models
from gpu_check.runs import resume_checks
from gpu_check.setting import Unavailable

from restrike import Callback


class MovingAverage(Callback):
    """As the usual EMA callback: it loads its weights on the CPU, and moves them when training starts."""

    weights = None

    def on_train_start(self, trainer, module):
        self.weights = [one.detach().to(module.device, copy=True) for one in self.weights or module.parameters()]

    def on_train_batch_end(self, trainer, module, *args):
        self.weights = [old.lerp(new.detach(), 0.1) for old, new in zip(self.weights, module.parameters(), strict=True)]
        module.log("average", self.weights[0].sum())

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class Collecting(models.Classifier):
    """Keeps an epoch's losses on the device, and its labels on the host."""

    def on_train_epoch_start(self):
        self.outputs = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.outputs.append((outputs["loss"], batch["label"].cpu()))

    def on_train_epoch_end(self):
        losses, labels = zip(*self.outputs, strict=True)
        self.log_dict({"median": torch.stack(losses).sort()[0][4], "labels": float(torch.cat(labels).numpy().sum())})


def checks(setting):
    width, rows = setting.size(32, 2), setting.size(32, 4)
    torch.backends.mkldnn.enabled = False  # many CPUs lack its kernels for an LSTM in bfloat16

    def make(net, module=models.Classifier, train=None, **flags):
        if flags.get("precision") == "bf16-mixed" and setting.on_gpu and torch.cuda.get_device_capability()[0] < 8:
            raise Unavailable("this GPU has no bfloat16")
        train = train or partial(models.loader, shuffle=True)
        return module(net(width)), [train(8 * rows - 1, rows), models.loader(2 * rows, rows)], flags

    makers = {
        f"{net.__name__}, {precision}": partial(make, net, precision=precision)
        for net in (models.ResNet, models.Transformer, models.LSTM)
        for precision in ("32-true", "16-mixed", "bf16-mixed")
    }
    makers |= {
        "a Pipeline through the GPU stage": partial(make, models.ResNet, train=models.pipeline),
        "background saves of a ResNet": partial(make, models.ResNet, async_checkpoints=True),
        "background saves of an LSTM, whose weights share memory": partial(make, models.LSTM, async_checkpoints=True),
        "a callback's moving average": lambda: make(models.Transformer, callbacks=[MovingAverage()]),
        "epoch outputs on two devices": partial(make, models.Transformer, Collecting),
    }
    return resume_checks(setting, makers)
