"""Saves each set-up's checkpoints with a released version, and resumes them with another. From tests/:

    RELEASE/bin/python -m released.checkpoints write FOLDER    every save, and what the release did from each
    python -m released.checkpoints check FOLDER                resumes them all, and compares bit for bit
    python -m released.checkpoints pack FOLDER                 keeps a few as released/VERSION.tar.xz, for the tests

Further words select the set-ups whose names contain one of them. Set OMP_NUM_THREADS=1, as the tests do.
"""

import argparse
import contextlib
import hashlib
import io
import json
import logging
import os
import platform
import random
import re
import shutil
import sys
import tarfile
import tempfile
import time
import traceback
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path

import restrike
from released.setups import SETUPS
from support.ipu import poptorch_double
from support.logs import history
from support.ranks import on_ranks
from support.runs import run

RECORD, LOGS = "record.json", "lightning_logs"


def arithmetic():
    """Equal wherever floats are rounded in the same way: on the same processor, under the same libraries."""
    about = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else [platform.processor()]
    processor = sorted({line for line in about if line.startswith(("model name", "flags")) or ":" not in line})
    libraries = [version(name) for name in ("torch", "torchmetrics", "numpy", "jaxlib", "optax")]
    return hashlib.sha256(repr([processor, libraries]).encode()).hexdigest()[:16]


def _on(setup, ranks, work):
    """Each rank's result, as JSON would give it back."""

    def quietly():
        logging.disable(logging.WARNING)
        return work()

    with poptorch_double() if setup.needs == "poptorch" else contextlib.nullcontext():
        return json.loads(json.dumps(on_ranks(ranks, quietly) if ranks > 1 else [work()]))


def _run(setup, ranks, folder, **changes):
    options = {**setup.options, **changes}
    if ranks > 1:
        options.update(devices=ranks, **({} if "plugins" in options else {"strategy": "ddp"}))
    elif max(setup.ranks) > 1:
        options.pop("plugins", None)
    if setup.logger:
        options["logger"] = setup.logger(folder)
    return run(setup.module, folder, **options)


def _outcome(setup, done, folder):
    outcome = {"trace": done.trace, "ending": done.ending}
    if setup.logger:
        logs = history(Path(done.trainer.logger.log_dir))
        outcome["logs"] = {name: [(int(step), float(value)) for step, value in logs[name]] for name in sorted(logs)}
        outcome["versions"] = sorted(path.name for path in (folder / LOGS).iterdir())
    return outcome


def _save(setup, folder):
    try:
        done = _run(setup, setup.ranks[0], folder, **setup.when_saved)
    except SystemExit:
        next(folder.rglob("last-interrupted.ckpt")).rename(folder / "0.ckpt")
        return
    if setup.save_after_fit:
        done.trainer.save_checkpoint(folder / f"{len(done.saves)}.ckpt")
    done.trainer.strategy.barrier()


def _unbroken(setup, folder):
    return _outcome(setup, _run(setup, setup.ranks[0], folder, most=0), folder)


def _resume(setup, ranks, saved, number, folder, twice):
    path = saved / f"{number}.ckpt"
    if setup.logger:
        shutil.copytree(saved / LOGS, folder / LOGS)
        (found := folder / LOGS / "version_0" / "checkpoints").mkdir()
        for earlier in reversed(range(number + 1)):  # so that the newest file is not the latest save
            if (saved / f"{earlier}.ckpt").exists():
                shutil.copy(saved / f"{earlier}.ckpt", found)
    try:
        done = _run(setup, ranks, folder, resume="auto" if setup.logger else path, most=int(twice))
    except restrike.ResumeError as error:
        return {"refused": str(error).replace(str(path), "FILE")}
    outcome = _outcome(setup, done, folder)
    outcome["warnings"] = [warning.replace(str(path), "FILE") for warning in done.warnings]
    if twice and done.saves and not setup.logger:
        done.trainer.strategy.barrier()
        outcome["resumed again"] = _outcome(setup, _run(setup, ranks, folder, resume=done.saves[0][0], most=0), folder)
    return outcome


def resume(setup, ranks, saved, numbers):
    """What each rank does from each save, by its number. Every third resumed run is itself saved and resumed."""
    scratch = Path(tempfile.mkdtemp(dir=".")).resolve()
    each = _on(
        setup, ranks, lambda: {n: _resume(setup, ranks, saved, n, scratch / str(n), n % 3 == 2) for n in numbers}
    )
    shutil.rmtree(scratch)
    return {number: [rank[number] for rank in each] for number in each[0]}


def write(name, folder):
    setup, saved = SETUPS[name], folder / name
    with tempfile.TemporaryDirectory() as scratch:
        _on(setup, setup.ranks[0], partial(_save, setup, Path(scratch, "saved")))
        shutil.copytree(Path(scratch, "saved"), saved, ignore=shutil.ignore_patterns("checkpoints", "hparams.yaml"))
        unbroken = _on(setup, setup.ranks[0], partial(_unbroken, setup, Path(scratch, "unbroken")))
    numbers = range(len(list(saved.glob("*.ckpt"))))
    resumed = {str(ranks): resume(setup, ranks, saved, numbers) for ranks in setup.ranks}
    record = {"version": restrike.__version__, "arithmetic": arithmetic(), "resumed": resumed}
    (saved / RECORD).write_text(json.dumps(record))
    # So to match the record is to match the unbroken run.
    return [
        f"save {number}: {difference}"
        for number, outcomes in resumed[str(setup.ranks[0])].items()
        for outcome, whole in zip(outcomes, unbroken, strict=True)
        for rest in [{**whole, "trace": whole["trace"][len(whole["trace"]) - len(outcome["trace"]) :]}]
        if setup.exact and (difference := first_difference({key: outcome[key] for key in rest}, rest))
    ]


def first_difference(found, expected, where="", close=lambda found, expected, where: False):
    """Says where two JSON values first differ. Floats may differ if `close` allows it."""
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        inner = (first_difference(found[key], expected[key], f"{where}[{key!r}]", close) for key in expected)
        return next(filter(None, inner), None)
    if isinstance(found, list) and isinstance(expected, list):
        pairs = enumerate(zip(found, expected, strict=False))
        inner = (first_difference(one, other, f"{where}[{at}]", close) for at, (one, other) in pairs)
        unequal = (
            len(found) != len(expected) and f"{where} has {len(found)} entries, not {len(expected)}: {found!s:.300}"
        )
        return next(filter(None, inner), unequal or None)
    if repr(found) == repr(expected) or (type(found) is type(expected) is float and close(found, expected, where)):
        return None
    return f"{where} is {found!r:.400}, not {expected!r:.400}"


def _without_advice(outcomes):
    """Which loaders can be split anew changes between releases. What is refused, and for which layout, must not."""
    advice = re.compile(r"(?:(?<=inside an epoch)|(?<=cannot be split anew))[.:] .*(?= To keep the model)")
    return [{**one, "refused": advice.sub(".", one["refused"])} if "refused" in one else one for one in outcomes]


def check(name, folder, **tolerance):
    """How the resumed runs differ from the record."""
    differences = []
    for ranks, expected in json.loads((folder / name / RECORD).read_text())["resumed"].items():
        found = resume(SETUPS[name], int(ranks), folder / name, list(map(int, expected)))
        for number in expected:
            now, then = _without_advice(found[number]), _without_advice(expected[number])
            if difference := first_difference(now, then, "rank", **tolerance):
                differences.append(f"save {number} on {ranks} rank(s): {difference}")
    return differences


def pack(folder, names):
    """Keeps each set-up's third save, which is mostly amid an accumulation, and another, or a short run's last two."""
    files = {}
    for name in (name for name in names if SETUPS[name].portable):
        record = json.loads((folder / name / RECORD).read_text())
        numbers = list(next(iter(record["resumed"].values())))
        others = numbers[-2:] if SETUPS[name].when_saved else [random.Random(name).choice(numbers[3:] or numbers[:1])]
        kept = dict.fromkeys([numbers[:3][-1], *others])
        record["resumed"] = {ranks: {n: each[n] for n in kept} for ranks, each in record["resumed"].items()}
        files[f"{name}/{RECORD}"] = json.dumps(record).encode()
        for path in (*(folder / name / f"{n}.ckpt" for n in kept), *(folder / name).rglob("*.csv")):
            files[path.relative_to(folder).as_posix()] = path.read_bytes()
    with tarfile.open(Path(__file__).with_name(f"{record['version']}.tar.xz"), "x:xz", preset=9) as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "check", "pack"])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    names, failed = [name for name in SETUPS if any(word in name for word in options.words or [""])], []
    if options.action == "pack":
        return pack(options.folder, names)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(JAX_NUM_CPU_DEVICES="4", JAX_COMPILATION_CACHE_DIR=scratch)
        os.environ.update(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        for name in names:
            start = time.perf_counter()
            try:
                problems = {"write": write, "check": check}[options.action](name, options.folder)
            except Exception:
                problems = [traceback.format_exc()]
            print(f"{'FAILED' if problems else 'ok':7}{name} ({time.perf_counter() - start:.1f} s)", flush=True)
            for problem in problems:
                print(f"    {problem}", flush=True)
            failed += [name] if problems else []
    print(f"{len(names) - len(failed)} of {len(names)} set-ups passed with {Path(restrike.__file__).parent}.")
    return f"Failed: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
