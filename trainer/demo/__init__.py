"""Trains twice in new processes: once unbroken, and once killed mid-epoch and resumed."""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

KILL_AT_STEP = 157


class _Result(TypedDict):
    accuracy: float
    weights: str  # their digest
    first_epoch: int
    first_batch: int


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("sklearn") is None:
        print("The demo's images come with scikit-learn. Install it: pip install scikit-learn", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="restrike-demo-") as name:
        folder = Path(name)
        print(f"Wrote {_write_digits(folder / 'digits')} handwritten digits as an image folder.\n", flush=True)
        print("1. An unbroken run.", flush=True)
        unbroken = _train(folder, "unbroken")
        print(f"\n2. The same run, killed at step {KILL_AT_STEP}.", flush=True)
        if _train(folder, "broken", "--kill-at", str(KILL_AT_STEP)) is not None:
            raise RuntimeError("The run that was to be killed finished.")
        print("\n\n3. Resumed in a new process, with another random state.", flush=True)
        resumed = _train(folder, "broken", "--resume")
    if unbroken is None or resumed is None:
        print("A training process failed; its error is above.", file=sys.stderr)
        return 1
    identical = resumed["weights"] == unbroken["weights"]
    print(f"\nResumed at epoch {resumed['first_epoch']}, batch {resumed['first_batch']}.")
    print(f"Validation accuracy: {resumed['accuracy']:.1%}")
    print(f"Weights identical to the unbroken run's: {'yes' if identical else 'NO'}")
    return 0 if identical and resumed["accuracy"] > 0.95 else 1


def _write_digits(root: Path) -> int:
    import cv2
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("val" if number % 5 == 0 else "train") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(cv2.imencode(".png", (image * 255 / 16).astype("uint8"))[1].tobytes())
    return len(digits.images)


def _train(folder: Path, run: str, *options: str) -> _Result | None:
    command = [sys.executable, "-m", "restrike.demo.train", str(folder / "digits"), str(folder / run), *options]
    if subprocess.run(command, check=False).returncode != 0:
        return None
    return json.loads((folder / run / "result.json").read_text())
