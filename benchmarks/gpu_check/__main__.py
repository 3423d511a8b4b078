"""Checks Restrike on this machine's CUDA GPUs, and prints one report. It fetches and installs nothing.

Each group of checks has its own processes and a time limit, so that a crash or a hang costs only that group.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# A group that resumes is started twice: for the unbroken runs, and then for the resumed ones.
TWICE, ONCE = ("unbroken", "resumed"), ("once",)
GROUPS = {"resume": TWICE, "transfers": ONCE, "nccl": TWICE, "fsdp": TWICE, "jax": TWICE, "dali": TWICE, "speed": ONCE}
FAILED, SKIPPED, PASSED = STATUSES = ("FAILED", "skipped", "passed")
WAITING = "waiting"  # for its resumed run
# Inside a cluster's job, Lightning would take that job's tasks for our ranks.
JOB_VARIABLES = ("SLURM_", "TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE")
LOG_LINES = 30


class Launcher:
    def __init__(self, folder, rehearse, seconds):
        self.folder, self.device = folder, "cpu" if rehearse else "cuda"
        self.deadline, self.longest = time.monotonic() + seconds, seconds / 4
        # The package is put together as setup.py maps it, so that this clone is checked, installed or not.
        package = folder / "source" / "restrike"
        for name in ("trainer", "plugins", "accelerators", "data"):
            shutil.copytree(ROOT / name, package if name == "trainer" else package / name)
        given = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        self.environment = {
            **(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo") if sys.platform == "linux" else {}),
            **{name: value for name, value in os.environ.items() if not name.startswith(JOB_VARIABLES)},
            **({"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"} if rehearse else {}),
            "PYTHONPATH": os.pathsep.join([str(package.parent), str(ROOT / "benchmarks"), *given]),
            "RESTRIKE_LIGHTNING": "pytorch_lightning",
        }

    def run_group(self, group, phases, ranks=1):
        """The outcome of each check, by its name. Its first failure stands, on whichever rank and in either phase."""
        outcomes = {}
        for phase in phases:
            rows = self._launch(group, phase, ranks)
            for name, status, detail in rows:
                if name not in outcomes or outcomes[name][0] not in (FAILED, SKIPPED):
                    outcomes[name] = status, detail
            if all(status != WAITING for _, status, _ in rows):
                break
        never_resumed = FAILED, "The unbroken run ended, and the resumed one did not."
        return {name: never_resumed if outcome[0] == WAITING else outcome for name, outcome in outcomes.items()}

    def _launch(self, group, phase, ranks):
        seconds = min(self.longest, self.deadline - time.monotonic())
        if seconds <= 0:
            return [(f"all of {group}", FAILED, "There was no time left. Run it alone, or give it more --minutes.")]
        results, log = (self.folder / f"{group}-{phase}.{suffix}" for suffix in ("jsonl", "log"))
        results.touch()
        command = [sys.executable, "-m", "gpu_check.worker", group, phase, self.device, str(results), str(seconds)]
        with log.open("ab") as output:
            processes = [
                subprocess.Popen(command, cwd=self.folder, env=self.environment | place, stdout=output, stderr=output)
                for place in (_places(ranks) if group in ("nccl", "fsdp") else [{}])
            ]
        trouble = _wait(processes, seconds)
        rows = [json.loads(line) for line in results.read_text().splitlines()]
        if trouble:
            last = log.read_text(errors="replace").splitlines()[-LOG_LINES:]
            rows.append((f"the rest of {group}", FAILED, "\n".join([f"The {phase} process {trouble}.", *last])))
        return rows


def _places(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    return [{**shared, "NODE_RANK": "0", "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _wait(processes, seconds):
    """What went wrong, if anything. The other ranks are ended with the first that fails, as they would wait for it."""
    end = time.monotonic() + seconds
    try:
        while time.monotonic() < end:
            codes = [process.poll() for process in processes]
            if any(codes):
                return f"ended with code {next(filter(None, codes))}"
            if None not in codes:
                return None
            time.sleep(0.1)
        return f"was stopped after {seconds:.0f} s"
    finally:
        for process in processes:
            process.kill()
            process.wait()


def report(machine, outcomes, rehearse, seconds):
    lines = ["Restrike's GPU check" + (": a rehearsal on the CPU, which says nothing about a GPU" if rehearse else "")]
    lines += [f"{name}: {value}" for name, value in machine.items()]
    for group, checks in outcomes.items():
        lines += ["", f"[{group}]"]
        for name, (status, detail) in checks.items():
            first, _, rest = detail.partition("\n")
            lines += [f"{status:8}{name}: {first}", *textwrap.indent(rest, " " * 10).splitlines()]
    statuses = [status for checks in outcomes.values() for status, _ in checks.values()]
    counts = ", ".join(f"{statuses.count(status)} {status.lower()}" for status in reversed(STATUSES))
    print("\n".join([*lines, "", f"{counts}, in {seconds:.0f} s"]))
    return PASSED in statuses and FAILED not in statuses


def main():
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same checks on the CPU, at small sizes")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="the groups to run")
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit; a process gets at most a quarter")
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        launcher = Launcher(Path(folder), options.rehearse, 60 * options.minutes)
        status, detail = next(iter(launcher.run_group("machine", ONCE).values()))
        if status != PASSED:
            sys.exit(f"Nothing was checked with {sys.executable}: {detail}")
        machine, outcomes = json.loads(detail), {}
        for group in options.only:
            print(f"Checking {group} ...", file=sys.stderr, flush=True)
            outcomes[group] = launcher.run_group(group, GROUPS[group], machine["ranks"])
    sys.exit(0 if report(machine, outcomes, options.rehearse, time.monotonic() - began) else 1)


if __name__ == "__main__":
    main()
