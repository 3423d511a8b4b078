"""A store that keeps each checkpoint as a folder, as a sharded one would."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from restrike.checkpoints import discovery
from restrike.checkpoints.files import FileStore
from restrike.checkpoints.store import CheckpointStore, Contents, DamagedCheckpointError
from restrike.cli import main
from restrike.plugins import SingleDevicePlugin
from support.runs import Recorder, run

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
FILES = FileStore()


class FolderStore(CheckpointStore):
    """A file for each top-level key, and an index that is written last."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        for key, value in checkpoint.items():
            FILES.save_checkpoint({key: value}, Path(path, f"{key}.part"))
        Path(path, "index.json").write_text(json.dumps(list(checkpoint)))

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return {key: FILES.load_checkpoint(file)[key] for key, file in self.parts(path).items()}

    def remove_checkpoint(self, path):
        FILES.remove_checkpoint(path)

    def holds(self, path):
        return any(Path(path).glob("*.part"))

    def list_checkpoints(self, folder, *, endings, depth):
        return {str(path): path.stat().st_mtime for path in Path(folder).glob("*") if path.name.endswith(endings)}

    def verify(self, path):
        for file in self.parts(path).values():
            FILES.verify(file)

    @contextlib.contextmanager
    def open(self, path):
        with contextlib.ExitStack() as stack:
            parts = {key: stack.enter_context(FILES.open(file)) for key, file in self.parts(path).items()}
            checkpoint = {key: part.checkpoint[key] for key, part in parts.items()}
            size = sum(part.size for part in parts.values())
            yield Contents(checkpoint=checkpoint, classes=[], size=size, has_checksums=True)

    def parts(self, path):
        if not (index := Path(path, "index.json")).exists():
            raise DamagedCheckpointError(str(path), "it has no index")
        return {key: f"{path}/{key}.part" for key in json.loads(index.read_text())}


class FolderPlugin(SingleDevicePlugin):
    def __init__(self):
        super().__init__(checkpoint_io=FolderStore())

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)  # on every rank


def train(folder, **flags):
    def callbacks():
        return [ModelCheckpoint(folder, "{step}", monitor="step", mode="max", every_n_train_steps=1, save_top_k=3)]

    return run(Recorder, folder, callbacks=callbacks, plugins=lambda: [FolderPlugin()], most=0, max_epochs=1, **flags)


@pytest.mark.parametrize("background", [False, True], ids=["at once", "in the background"])
def test_auto_resumes_from_the_last_whole_folder(tmp_path, background):
    unbroken = train(tmp_path / "run", async_checkpoints=background)
    whole, changed, half_written = sorted((tmp_path / "run").iterdir())  # the older ones were pruned
    (half_written / "index.json").unlink()
    weights = unbroken.trainer.strategy.checkpoint_io.load_checkpoint(changed)["state_dict"]["net.0.weight"]
    part = changed / "state_dict.part"
    part.write_bytes(part.read_bytes().replace(weights.numpy().tobytes(), torch.zeros_like(weights).numpy().tobytes()))
    step = int(whole.stem.removeprefix("step="))

    resumed = train(tmp_path / "run", resume="auto", async_checkpoints=background)

    assert resumed.trainer.ckpt_path == str(whole)
    assert resumed.trace == unbroken.trace[unbroken.saves[step - 1][1] :] != []
    assert resumed.ending == unbroken.ending
    assert resumed.warnings[0] == f"{half_written} is damaged, or is no checkpoint (it has no index). It is skipped."
    assert len(resumed.warnings) == 2 and resumed.warnings[1].startswith(f"{part} is damaged")


def test_inspect_and_diff_read_a_folder_through_its_store(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(discovery, "STORES", [*discovery.STORES, FolderStore()])
    trainer = train(tmp_path / "run").trainer
    first, _, last = map(str, sorted((tmp_path / "run").iterdir()))
    FILES.save_checkpoint(FolderStore().load_checkpoint(last), "one-file.ckpt")
    capsys.readouterr()
    assert main(["inspect", last, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["step"], summary["layout"]) == (trainer.global_step, {"ranks": 1, "plugin": "FolderPlugin"})
    assert main(["diff", last, "one-file.ckpt", "--all"]) == 0
    assert main(["diff", first, last]) == 1 and "state_dict.net.0.weight: " in capsys.readouterr().out
    Path(last, "index.json").unlink()
    assert main(["inspect", last]) == 1 and "it has no index" in capsys.readouterr().out
