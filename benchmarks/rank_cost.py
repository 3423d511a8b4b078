"""What DDP and FSDP cost each of 1, 2 and 4 ranks, beside Lightning's same strategy: memory, writes and time per step.

The ranks are processes on this machine's CPU, with one thread each. It needs Linux.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import re
import socket
import statistics
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from common import BARE, quietly, report, report_rounds
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import restrike

MIB, ROWS, BLOCKS = 2**20, 16, 8
PEERS = {"ddp": "DDPStrategy", "fsdp2": "ModelParallelStrategy"}


class Model(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(BLOCKS))
        self.net, self.width = nn.Sequential(*blocks), width

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class ShardedModel(Model):
    """The units that FSDPPlugin chooses by itself."""

    def configure_model(self):
        for unit in (*self.net, self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])


def fit(strategy, count, is_ours, width, batches, callback, *, resume=None, **flags):
    model = Model if is_ours or strategy == "ddp" else ShardedModel
    if not is_ours:
        strategy = DDPStrategy() if strategy == "ddp" else ModelParallelStrategy(count, 1)
    trainer_class = restrike.Trainer if is_ours else pl.Trainer
    trainer = trainer_class(strategy=strategy, devices=count, max_epochs=1, callbacks=[callback], **BARE, **flags)
    rows = torch.randn(batches * count * ROWS, width, generator=torch.Generator().manual_seed(0))
    trainer.fit(model(width), DataLoader(rows, ROWS, shuffle=True), ckpt_path=resume)
    return callback


def kernel_count(file, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[1])


class Meter(pl.Callback):
    """Notes the peak of resident memory above that at its creation, and the bytes that each save sends to a disk."""

    def __init__(self, folder=None):
        gc.collect()
        self.folder, self.figures, self.base = folder, {}, kernel_count("status", "VmRSS")
        self.peak()

    def peak(self):
        """Since the last call."""
        peak = kernel_count("status", "VmHWM")
        Path("/proc/self/clear_refs").write_text("5")
        return (peak - self.base) / 1024

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.folder and batch_idx in (3, 4):
            self.figures.setdefault("Peak memory in training", self.peak())
            moment = "after an update" if batch_idx == 3 else "inside an accumulation"
            before = kernel_count("io", "write_bytes")
            trainer.save_checkpoint(self.folder / f"{batch_idx}.ckpt")
            self.figures[f"Peak memory in a save {moment}"] = self.peak()
            self.figures[f"Written in a save {moment}"] = (kernel_count("io", "write_bytes") - before) / MIB


def memory(count, strategy, is_ours, width, folder):
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: a tensor that is freed leaves the process at once
    for size, place in ((8, folder / "first"), (width, folder)):  # the first only loads all code
        figures = fit(strategy, count, is_ours, size, 6, Meter(place), accumulate_grad_batches=2).figures
        meter = fit(strategy, count, is_ours, size, 6, Meter(), resume=place / "4.ckpt", accumulate_grad_batches=2)
    return {**figures, "Peak memory in a resume and its first step": meter.peak()}


class Clock(pl.Callback):
    """Milliseconds for each step but the first five."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 5:
            self.began = time.perf_counter()

    def on_train_epoch_end(self, trainer, module):
        self.step = 1e3 * (time.perf_counter() - self.began) / (trainer.num_training_batches - 5)


def step_times(count, strategy, width, steps, rounds):
    pairs = []
    for number in range(rounds):
        turns = (True, False) if number % 2 else (False, True)
        times = {is_ours: fit(strategy, count, is_ours, width, 5 + steps, Clock()).step for is_ours in turns}
        pairs.append((times[True], times[False]))
    return pairs


def on_ranks(count, work, *arguments):
    """What `work(count, *arguments)` returns on each of `count` new processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results = multiprocessing.get_context("fork").SimpleQueue()

    def run(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(NODE_RANK="0", LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        with quietly():
            results.put((rank, work(count, *arguments)))
        dist.barrier()
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(run, nprocs=count, start_method="fork")
    return [result for _, result in sorted(results.get() for _ in range(count))]


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / MIB


def report_memory(strategy, count, options):
    results = []
    for is_ours in (True, False):
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            ranks = on_ranks(count, memory, strategy, is_ours, options.width, Path(name))
            results.append((ranks, [size_of(Path(name, f"{number}.ckpt")) for number in (3, 4)]))
    (ours, our_sizes), (theirs, their_sizes) = results
    for title in ours[0]:
        mine, other = ([rank[title] for rank in ranks] for ranks in (ours, theirs))
        if not max(other):
            print(f"  {title}: not counted on this file system. Pass --folder on a disk.")
            continue
        each = ", ".join(f"{value:.0f}" for value in mine)
        report(f"  {title} (by rank: {each}), most", max(mine), PEERS[strategy], max(other), "MiB")
    for moment, mine, other in zip(("after an update", "inside an accumulation"), our_sizes, their_sizes, strict=True):
        report(f"  Checkpoint {moment}", mine, PEERS[strategy], other, "MiB")


def report_steps(strategy, count, options):
    pairs = on_ranks(count, step_times, strategy, options.step_width, options.steps, options.rounds)[0]
    low, _, high = statistics.quantiles([mine / other for mine, other in pairs], method="inclusive")
    report_rounds(f"  Step (half of the ratios are {low:.2f} to {high:.2f})", PEERS[strategy], pairs, "ms")


def main():
    parts = {"memory": report_memory, "steps": report_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--strategies", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--width", type=int, default=1024, help="of the 16 layers; 1024 gives 64 MiB of weights")
    parser.add_argument("--step-width", type=int, default=64, help="the same for timing; small, so that overhead shows")
    parser.add_argument("--steps", type=int, default=20, help="in each round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for strategy in options.strategies:
        for count in options.ranks:
            print(f'strategy="{strategy}", devices={count}', flush=True)
            for name in [options.only] if options.only else parts:
                parts[name](strategy, count, options)


if __name__ == "__main__":
    main()
