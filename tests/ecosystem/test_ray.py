"""Real workers of Ray Train are killed, and the run goes on from the checkpoint that was reported."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from restrike.checkpoints.files import FileStore
from support.isolation import run_isolated

# Each worker that Ray starts imports torch anew.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra"),
]
ROOT = Path(__file__).parents[2]
JOB = ROOT / "tests/support/ray_job.py"
GIVEN_TO_THE_DOCS = """
import os, torch
from pytorch_lightning.demos.boring_classes import BoringModel as make_model
storage, make_loader = os.getcwd(), lambda: torch.utils.data.DataLoader(torch.ones(22, 32))
"""


def run(folder, **settings):
    """The unbroken run's batches, the killed run's, and the metrics of the checkpoints that Ray has."""
    run_isolated(JOB, folder, json.dumps(settings))
    traces = (list(map(json.loads, (folder / name).read_text().splitlines())) for name in ("unbroken", "broken"))
    return *traces, json.loads((folder / "reports").read_text())


def samples(lines):
    return [(line["batch"], line["samples"]) for line in lines]


def logs(folder, name):
    (file,) = folder.glob(f"{name}-logs/*/metrics.csv")
    return file.read_text()


def plugin_in(checkpoint):
    """Whose state it says that it holds. Outside Ray, only that plugin takes the state."""
    return FileStore().load_checkpoint(checkpoint)["restrike"]["ranks"][0]["components"]["plugin"]["kind"]


def test_ddp_goes_on_inside_an_epoch_and_then_on_one_worker(tmp_path):
    reporter = {"every_n_train_steps": 3}  # after the batches 5 and 11
    unbroken, broken, reports = run(
        tmp_path, plugin="RayDDPPlugin", reporter=reporter, kills=[6, 13], workers=[2, 1], is_remote=True
    )
    assert broken[:15] == unbroken[:7] + unbroken[6:14]
    assert samples(broken[15:]) == samples(unbroken[12:])
    assert [(report["epoch"], report["step"]) for report in reports] == [(0, 3), (0, 4), (1, 6), (1, 8)]
    assert logs(tmp_path, "broken").splitlines()[:8] == logs(tmp_path, "unbroken").splitlines()[:8]
    assert plugin_in(max(tmp_path.glob("run/checkpoint_*/checkpoint.ckpt"))) == "DDPPlugin"
    assert "Training starts afresh, although Ray has" in (tmp_path / "warning").read_text()  # a fit without "auto"
    assert reports[1]["loss_epoch"] == float(logs(tmp_path, "unbroken").splitlines()[5].split(",")[1])


def test_fsdp_reports_each_workers_shards_and_goes_on_with_three(tmp_path):
    reporter = {"every_n_train_steps": 3, "upload_in_background": True}
    unbroken, broken, reports = run(
        tmp_path, plugin="RayFSDPPlugin", reporter=reporter, kills=[6], workers=[2, 3], async_checkpoints=True
    )
    assert broken[:7] == unbroken[:7] and samples(broken[7:]) == samples(unbroken[6:])
    assert [report["step"] for report in reports] == [3, 4, 6, 8]
    folders = sorted(tmp_path.glob("run/checkpoint_*/checkpoint.ckpt"))
    assert plugin_in(folders[0]) == "FSDPPlugin"
    assert [len(list(folder.glob("*.distcp"))) for folder in folders] == [2, 3, 3, 3]


def test_rays_own_classes_resume_from_the_later_of_its_checkpoint_and_a_folders(tmp_path):
    own = {"plugin": "RayDDPStrategy", "reporter": "RayTrainReportCallback", "async_checkpoints": True}
    # Ray has the end of the first epoch, and the folder gets the batches 5 and 11.
    unbroken, broken, reports = run(tmp_path, **own, own_folder=3, kills=[9, 14], workers=[2])
    assert broken == unbroken[:10] + unbroken[8:15] + unbroken[12:]
    assert [report["step"] for report in reports] == [4, 8]
    assert logs(tmp_path, "broken") == logs(tmp_path, "unbroken")


def test_the_script_of_the_docs(tmp_path):
    (block,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/ray.md").read_text())
    check = "assert [metrics['step'] for _, metrics in result.best_checkpoints][-3:] == [99, 100, 110]"
    run_isolated("-c", GIVEN_TO_THE_DOCS + block + check)
