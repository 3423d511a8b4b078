"""Kills a training job with SIGKILL at random moments, and restarts it with the same command until it finishes.

Every finished job must have the unbroken job's weights and logs, and no start may warn of an inexact resume. A third
of the kills come in a save, a third while another file is written or removed, and a third by the clock, start-up
included. Every other job saves in the background. With --sharded the job trains under FSDP and also replaces
`last.ckpt` with each save, and a kill ends all ranks at once.
"""

import argparse
import contextlib
import gc
import importlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ.update(
    OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo"
)  # threads do not survive a fork

from restrike.checkpoints.sharded import ShardedStore
from support import job
from support.ranks import free_port

SETTINGS = {"save_every": 2, "samples": 40, "max_epochs": 3, "ballast": 2**19, "val_check_interval": 15, "columns": 4}
SAVED_FILE = re.compile(r"\.ckpt|\.distcp|rest-|index-|\.metadata")
SAVING = multiprocessing.RawArray("b", 64)  # by rank: 1 during a sharded save, and 2 during one in the background


def is_save(event, name, mode):
    return event == "open" and "w" in mode and SAVED_FILE.search(name) and not name.startswith(".restrike-")


def is_other_change(event, name, mode):
    return event != "open" or ("w" in mode and not is_save(event, name, mode))


def die_in(is_target, count, calls):
    """Kill this job some `calls` into its `count`-th such file operation, which no load on the host shifts."""
    operations, since = itertools.count(1), itertools.count(1)

    def on_call(*_):
        if next(since) >= calls:
            os.killpg(0, signal.SIGKILL)

    def on_event(event, arguments):
        if event in ("open", "os.rename", "os.remove"):
            name, mode = os.path.basename(str(arguments[0])), str(arguments[1])
            if is_target(event, name, mode) and next(operations) == count:
                sys.setprofile(on_call)

    sys.addaudithook(on_event)


def train(folder, settings, trap):
    os.setsid()
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    rank, others = start_ranks(settings["devices"]) if settings.get("strategy") == "fsdp2" else (0, [])
    if trap and rank == (trap[2] % (len(others) + 1) if trap[0] is is_save else 0):
        die_in(*trap)
    job.train(folder, **settings)
    if rank == 0 and any(os.waitpid(other, 0)[1] for other in others):
        sys.exit("Another rank failed.")


def start_ranks(count):
    """Forks the other ranks. Returns this one's number, and a process id for each of the others."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), NODE_RANK="0", WORLD_SIZE=str(count))
    rank, others, write = 0, [], ShardedStore.write
    while len(others) < count - 1:
        others.append(0 if rank else os.fork())
        rank = rank or (0 if others[-1] else len(others))
    os.environ["LOCAL_RANK"] = str(rank)

    def noted_write(*arguments):
        SAVING[rank] = 1 if threading.current_thread() is threading.main_thread() else 2
        write(*arguments)
        SAVING[rank] = 0

    ShardedStore.write = noted_write
    return rank, others


def was_killed(folder, settings, trap=None, seconds=None):
    """Starts the job once, as a fork of this process."""
    folder.mkdir(exist_ok=True)
    SAVING[:] = bytes(len(SAVING))
    process = multiprocessing.get_context("fork").Process(target=train, args=(folder, settings, trap))
    process.start()
    process.join(seconds)
    process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"The job in {folder} failed with status {process.exitcode}:\n{(folder / 'stderr').read_text()}")
    return process.exitcode != 0


def warm_up(folder):
    """A process's first fit and first resume import and cache much, which every fork then has for free."""
    logging.disable(logging.INFO)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folder.mkdir()
        for steps in (2, 4):
            job.train(folder, **SETTINGS | {"max_steps": steps, "val_check_interval": 2})
    gc.freeze()


def outcome(folder):
    # A start that was killed before its first save has left a version with no checkpoint.
    (version,) = {path.parents[1] for path in folder.glob("lightning_logs/*/checkpoints/*.ckpt")}
    logs = {name: (version / name).read_text().splitlines() for name in ("metrics.csv", "hparams.yaml")}
    return json.loads((folder / "result.json").read_text())["weights"], logs


def differences(found, expected):
    """Empty if there are none. Otherwise it speaks of both the weights and the logs."""
    (weights, logs), (expected_weights, expected_logs) = found, expected
    about_logs = []
    for name, lines in logs.items():
        pairs = enumerate(itertools.zip_longest(lines, expected_logs[name]), 1)
        if first := next(((number, pair) for number, pair in pairs if pair[0] != pair[1]), None):
            number, (line, expected_line) = first
            counts = f"{name} has {len(lines)} lines for {len(expected_logs[name])}"
            about_logs.append(f"{counts}, and line {number} is {line!r} for {expected_line!r}")
    if weights == expected_weights and not about_logs:
        return ""
    of_weights = "The weights are equal." if weights == expected_weights else "The weights differ."
    return f"{of_weights} The logs {'differ: ' + '; '.join(about_logs) if about_logs else 'are equal'}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, help="default: 1, or 2 with --sharded")
    parser.add_argument("--sharded", action="store_true")
    options = parser.parse_args()
    options.ranks = options.ranks or 1 + options.sharded
    several = {"devices": options.ranks, "strategy": "ddp_fork", "samples": SETTINGS["samples"] * options.ranks}
    settings = SETTINGS | (several if options.ranks > 1 else {})
    if options.sharded:
        settings |= several | {"strategy": "fsdp2", "saver": {"save_last": True}}
        for module in ("restrike.checkpoints.shards.writing", "torch.distributed.fsdp"):
            importlib.import_module(module)  # once, and not in each fork
    rng, kills, in_saves, in_background, resumes, finished = random.Random(options.seed), 0, 0, 0, 0, 0
    root = Path(tempfile.mkdtemp())  # it stays after a failure
    warm_up(root / "warm-up")
    began, cpu = time.perf_counter(), sum(os.times()[:4])
    was_killed(root / "unbroken", settings)
    expected, seconds = outcome(root / "unbroken"), time.perf_counter() - began
    while True:
        folder = root / f"job{finished}"
        background = {"async_checkpoints": finished % 2 == options.seed % 2}
        calls = round(2 ** rng.uniform(0, 11))
        ways = [
            {"trap": (is_save, rng.randint(1 if kills else 2 + 6 * options.sharded, 4 + 12 * options.sharded), calls)},
            {"trap": (is_other_change, rng.randint(1, 20 + 40 * options.sharded), calls)},
            {"seconds": rng.uniform(0, seconds / 3)},
        ]
        unfinished = set(folder.glob("lightning_logs/*/checkpoints/*.ckpt.*"))
        if was_killed(folder, settings | background, **(ways[kills % 3] if kills < options.kills else {})):
            kills += 1
            left = set(folder.glob("lightning_logs/*/checkpoints/*.ckpt.*")) - unfinished
            in_saves += any(SAVING) if options.sharded else bool(left)
            in_background += 2 in SAVING
            resumes += any(folder.glob("lightning_logs/*/checkpoints/*.ckpt"))
            continue
        said = [line for line in (folder / "stderr").read_text().splitlines() if "ResumeWarning" in line]
        if fault := differences(outcome(folder), expected) or "\n".join(said):
            sys.exit(f"After {kills} kills, the job in {folder} did not end as the unbroken one. {fault}")
        shutil.rmtree(folder)
        finished += 1
        if kills >= options.kills:
            break
    shutil.rmtree(root)
    print(f"{kills} kills, {in_saves} of them during a save, {resumes} with a checkpoint to resume from")
    if options.sharded:
        print(f"{in_saves - in_background} of those saves were blocking, and {in_background} in the background")
    print(f"{finished} job(s) ended with the unbroken weights and logs")
    print(f"{time.perf_counter() - began:.0f} s, and {sum(os.times()[:4]) - cpu:.0f} s of CPU")


if __name__ == "__main__":
    main()
