"""Kills a training job with SIGKILL at random moments, and restarts it with the same command until it finishes.

Every finished job must have the unbroken job's weights and CSV log. Half of the kills wait for a save to begin, and
every other job saves in the background.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch._dynamo", "restrike.trainer"])


def train(folder, settings):
    from support import job

    job.in_own_session(folder, settings, {"GLOO_SOCKET_IFNAME": "lo"})


def start(folder, settings, sign="under way"):
    """A process's first steps and first save take as long as all the rest, so most kills wait until they are done."""
    folder.mkdir(exist_ok=True)
    (folder / sign).unlink(missing_ok=True)
    process = context.Process(target=train, args=(folder, settings))
    process.start()
    while process.is_alive() and not (folder / sign).exists():
        time.sleep(0.001)
    return process


def is_saving(folder):
    return any(folder.glob("lightning_logs/*/checkpoints/*.restrike-unfinished"))


def outcome(folder, process):
    process.join()
    if process.exitcode != 0:
        sys.exit(f"The job failed with status {process.exitcode}:\n{(folder / 'stderr').read_text()}")
    log = max(folder.glob("lightning_logs/*/metrics.csv"), key=os.path.getmtime)
    return json.loads((folder / "result.json").read_text())["weights"], log.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    settings = {"save_every": 2, "samples": 80, "max_epochs": 3, "ballast": 8 * 2**20, "val_check_interval": 15}
    settings |= {"devices": options.ranks, "strategy": "ddp_fork"} if options.ranks > 1 else {}
    rng, kills, in_saves, resumes, finished = random.Random(options.seed), 0, 0, 0, 0
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        process, began = start(root / "unbroken", settings), time.perf_counter()
        expected, seconds = outcome(root / "unbroken", process), time.perf_counter() - began
        while True:
            folder = root / f"job{finished}"
            background = {"async_checkpoints": finished % 2 == options.seed % 2}
            process = start(folder, settings | background, "started" if kills % 3 == 2 else "under way")
            if kills < options.kills:
                process.join(rng.uniform(0, seconds / 5))
                while kills % 2 and process.is_alive() and not is_saving(folder):
                    time.sleep(0.0005)
                if process.is_alive():
                    os.killpg(process.pid, signal.SIGKILL)
                    process.join()
                    kills, in_saves = kills + 1, in_saves + is_saving(folder)
                    resumes += any(folder.glob("lightning_logs/*/checkpoints/*.ckpt"))
                    continue
            if outcome(folder, process) != expected:
                sys.exit(f"After {kills} kills, job {finished} ended with other weights or another log.")
            finished += 1
            if kills == options.kills:
                break
    print(f"{kills} kills, {in_saves} of them during a save, {resumes} with a checkpoint to resume from")
    print(f"{finished} job(s) ended with the unbroken weights and log")


if __name__ == "__main__":
    main()
