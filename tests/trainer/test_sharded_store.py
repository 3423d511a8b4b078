"""Checkpoints that are folders, apart from any Trainer: real ranks write and read DTensors."""

import contextlib
import errno
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch

from restrike import ResumeError
from restrike.checkpoints.files import FileStore
from restrike.checkpoints.sharded import ShardedStore
from restrike.checkpoints.store import DamagedCheckpointError
from restrike.cli import main
from support.ranks import on_ranks
from support.shards import connect, needs_fsdp2, plain, sharded, whole
from support.shards import server as server

RELEASED = Path(__file__).parent / "formats" / "folder-1.ckpt"  # `whole()` on 2 ranks
FILES = FileStore()
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def folder():
    return Path(shutil.copytree(RELEASED, "run/saved.ckpt"))


def steps_in(folder):
    """By name, of all that is taken for a checkpoint. Each must be intact."""
    found = FILES.list_checkpoints(str(folder), endings=(".ckpt",), depth=1)
    loaded = {os.path.basename(path): FILES.load_checkpoint(path) for path in found}
    assert all(plain(one) == plain(whole(one["global_step"])) for one in loaded.values())
    return {name: one["global_step"] for name, one in loaded.items()}


def raised(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return error


def test_a_folder_of_format_1_loads_as_whole_tensors():
    assert plain(FILES.load_checkpoint(RELEASED)) == plain(whole())


def test_the_commands_read_a_folder(folder, capsys):
    torch.save(whole(), "same.ckpt")
    torch.save(whole(1), "other.ckpt")
    assert main(["inspect", str(folder), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["integrity"], summary["objects"]) == ("intact", [])
    assert summary["bytes"] == sum(file.stat().st_size for file in folder.iterdir())
    assert summary["parts"]["state_dict"] == {
        "tensors": 6,
        "bytes": sum(one.numel() * one.element_size() for one in whole()["state_dict"].values()),
    }
    assert main(["diff", str(folder), "same.ckpt", "--all"]) == 0
    assert main(["diff", f"{folder}/", "other.ckpt"]) == 1
    assert "state_dict.columns: 15 of 15 elements differ" in capsys.readouterr().out
    assert main(["export", str(folder), "one.ckpt"]) == 0
    assert plain(torch.load("one.ckpt", weights_only=True)) == plain(whole())
    assert main(["export", str(folder), str(folder)]) == main(["export", "absent", "two.ckpt"]) == 2
    assert "not found: absent" in capsys.readouterr().err


@pytest.mark.parametrize("harm", ["deleted", "cut", "changed"])
def test_harm_to_any_file_is_found_and_named(folder, harm):
    for file in sorted(folder.iterdir()):
        content = file.read_bytes()
        changed = bytearray(content)
        changed[len(content) // 8] ^= 0x40
        file.unlink() if harm == "deleted" else file.write_bytes(content[:-9] if harm == "cut" else changed)
        for read in (FILES.verify, FILES.load_checkpoint):
            with pytest.raises(DamagedCheckpointError, match=file.name):
                read(str(folder))
        assert main(["inspect", str(folder)]) == 1 and main(["export", str(folder), "one.ckpt"]) == 2
        file.write_bytes(content)
    assert steps_in("run") == {"saved.ckpt": 0} and not os.path.exists("one.ckpt")


def test_a_newer_format_says_so(folder):
    (index,) = folder.glob("index-*")
    index.write_text('{"format": 2}')
    with pytest.raises(ResumeError, match=r"format 2.*Upgrade"):
        FILES.load_checkpoint(folder)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_from_metadata_is_run(folder):
    """Without an index it passes for a folder of Lightning's, whose `.metadata` has no checksum."""
    next(folder.glob("index-*")).unlink()
    next(folder.glob("rest-*")).rename(folder / "meta.pt")
    (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(DamagedCheckpointError, match=r"\.metadata cannot be read"):
        FILES.load_checkpoint(folder)
    assert main(["inspect", str(folder)]) == 1 and main(["diff", str(folder), str(folder)]) == 2
    assert not os.path.exists("ran")


@needs_fsdp2
def test_code_in_the_rest_runs_only_if_it_is_trusted():
    ShardedStore().save_checkpoint({"own": MakesFolder()}, "code.ckpt")
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        FILES.load_checkpoint("code.ckpt")
    assert main(["inspect", "code.ckpt"]) == 0 and main(["export", "code.ckpt", "one.ckpt"]) == 2
    assert not os.path.exists("ran")
    assert main(["export", "code.ckpt", "one.ckpt", "--weights_only", "false"]) == 0 and os.path.exists("ran")


def test_an_open_folder_outlasts_its_deletion(folder):
    with FILES.keeping_open(str(folder)):
        FileStore().remove_checkpoint(folder)
        assert os.listdir("run") == [] and plain(FILES.load_checkpoint(folder)) == plain(whole())


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@needs_fsdp2
def test_three_ranks_write_read_and_fail_together(tmp_path):
    large = torch.arange(3 * 2**20, dtype=torch.float32).view(-1, 64)
    torch.save(whole(), tmp_path / "file.ckpt")

    def work():
        import torch.distributed.checkpoint as dcp
        from torch.distributed.device_mesh import init_device_mesh

        os.chdir(tmp_path)
        store, mesh = connect(3)
        rank, state = mesh.get_rank(), sharded(whole(), mesh)
        store.save_checkpoint(state, f"run/rank{rank}.ckpt")
        store.mesh = mesh
        for path in ("run/rank0.ckpt", RELEASED):
            loaded = store.load_checkpoint(path)
            assert plain(loaded) == plain(whole())
            for name in ("even", "uneven", "one_row", "columns", "copied"):
                assert loaded["state_dict"][name].placements == state["state_dict"][name].placements
        assert plain(store.load_checkpoint("file.ckpt")) == plain(whole())
        by_torch = {"state_dict": {"uneven": sharded(whole(1), mesh)["state_dict"]["uneven"]}}
        dcp.load(by_torch, checkpoint_id="run/rank0.ckpt")
        assert plain(by_torch["state_dict"]["uneven"]) == plain(whole()["state_dict"]["uneven"])

        # One chunk of 12 MiB, of which each rank needs a third.
        store.save_checkpoint(sharded({"large": large}, replicas := init_device_mesh("cpu", (3, 1))), "large.ckpt")
        before, part = bytes_read(), store.load_checkpoint("large.ckpt")["large"].to_local()
        assert bytes_read() - before < 1.2 * large.nbytes / 3 and torch.equal(part, large.chunk(3)[rank])
        store.mesh = replicas
        assert plain(store.load_checkpoint(RELEASED)) == plain(whole())
        store.mesh = mesh

        store.separate_folders = True
        store.save_checkpoint(state, f"machine{rank}")
        store.separate_folders = False

        errors = {"hidden": raised(store.save_checkpoint, {"own": SimpleNamespace(state=state)}, "run/new.ckpt")}
        errors["uneven"] = raised(store.save_checkpoint, state if rank else {}, "run/new.ckpt")
        errors["foreign"] = raised(store.save_checkpoint, state, "run")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for failing, name in ((2, "new"), (1, "rank0"), (0, "rank0")):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if rank == failing else limits)
            errors[failing] = raised(store.save_checkpoint, sharded(whole(1), mesh), f"run/{name}.ckpt")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        if rank == 0:
            with open(next(Path(shutil.copytree("run/rank0.ckpt", "harmed.ckpt")).glob("__2_*")), "r+b") as file:
                file.write(b"harm")
        torch.distributed.barrier()
        store.save_checkpoint(state, "twin.ckpt")
        errors["mixed"] = raised(store.load_checkpoint, "twin.ckpt" if rank == 1 else "run/rank0.ckpt")
        errors["load"] = raised(store.load_checkpoint, "harmed.ckpt")
        errors["verify"] = raised(store.verify_together, "harmed.ckpt", None)
        return errors

    for errors in on_ranks(3, work):
        assert "own is a SimpleNamespace with a sharded tensor inside" in str(errors["hidden"])
        assert "of some ranks only" in str(errors["uneven"]) and "folder with other files" in str(errors["foreign"])
        for failing, name in ((2, "new"), (1, "rank0"), (0, "rank0")):
            assert errors[failing].errno == errno.EFBIG and f"write run/{name}.ckpt: " in str(errors[failing])
        assert isinstance(errors["mixed"], ResumeError) and "found different checkpoints" in str(errors["mixed"])
        for error in (errors["load"], errors["verify"]):
            assert isinstance(error, DamagedCheckpointError) and "a checksum of __2_" in str(error)
    assert os.listdir("run") == ["rank0.ckpt"] and len(os.listdir("run/rank0.ckpt")) == 6
    assert steps_in("run") == {"rank0.ckpt": 0}
    assert main(["diff", "run/rank0.ckpt", str(RELEASED), "--all"]) == 0
    for rank in range(3):
        shutil.copytree(f"machine{rank}", "merged/all.ckpt", dirs_exist_ok=True)
    assert steps_in("merged") == {"all.ckpt": 0} and len(os.listdir("machine1")) == 1


@needs_fsdp2
def test_the_disk_holds_the_old_or_the_new_one_at_every_moment(tmp_path):
    """A copy of the folder before each change to it is what a kill there would leave."""

    def work():
        os.chdir(tmp_path)
        store, mesh = connect(1)
        moments, watching = [], []

        def copy_folder(event, _):
            if watching and event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link"):
                step = watching.pop()
                names = sorted(Path("run").rglob("*"))
                if not moments or names != moments[-1][2] or event == "os.remove":
                    moments.append((shutil.copytree("run", f"moment{len(moments)}"), step, names))
                watching.append(step)

        store.save_checkpoint(sharded(whole(0), mesh), "run/last.ckpt")
        store.save_checkpoint(sharded(whole(2), mesh), "other.ckpt")
        changes = [
            lambda: store.save_checkpoint(sharded(whole(1), mesh), "run/last.ckpt"),
            lambda: store.copy_checkpoint("other.ckpt", "run/last.ckpt"),
            lambda: FILES.save_checkpoint(whole(3), "run/last.ckpt"),
            lambda: store.save_checkpoint(sharded(whole(4), mesh), "run/last.ckpt"),
            lambda: (
                store.save_checkpoint(sharded(whole(5), mesh), "run/5.ckpt"),
                store.remove_checkpoint("run/last.ckpt"),
            ),
        ]
        sys.addaudithook(copy_folder)
        for step, change in enumerate(changes, 1):
            watching.append(step)
            change()
            watching.clear()
        return moments

    (moments,) = on_ranks(1, work)
    assert len(moments) > 30 and os.listdir("run") == ["5.ckpt"]
    for copy, step, _ in moments:
        found = steps_in(copy)
        assert max(found.values()) in (step - 1, step)
        assert "last.ckpt" in found or step > 2
        FILES.remove_unfinished(copy, depth=1)
        assert steps_in(copy) == found and sorted(os.listdir(copy)) == sorted(found)
        assert all(len(os.listdir(one)) == 4 for one in Path(copy).iterdir() if one.is_dir())


@pytest.mark.slow
@needs_fsdp2
def test_ranks_write_and_read_an_object_store(server):
    settings, run = fsspec.config.conf["s3"], server.run

    def work():
        fsspec.config.conf["s3"] = settings
        store, mesh = connect(2)
        for step in (0, 1):
            store.save_checkpoint(sharded(whole(step), mesh), f"{run}/last.ckpt")
        store.mesh = mesh
        return plain(store.load_checkpoint(f"{run}/last.ckpt"))

    assert on_ranks(2, work) == [plain(whole(1))] * 2
    FILES.copy_checkpoint(f"{run}/last.ckpt", f"{run}/copy.ckpt")
    assert len(server.copies) == 2 and len(fsspec.filesystem("s3").find(run)) == 10
    assert main(["export", f"{run}/copy.ckpt", f"{run}/file.ckpt"]) == 0
    assert main(["diff", f"{run}/last.ckpt", f"{run}/file.ckpt", "--all"]) == 0
    FILES.save_checkpoint(whole(2), f"{run}/last.ckpt")
    FILES.copy_checkpoint(str(RELEASED), f"{run}/file.ckpt")
    assert steps_in(run) == {"last.ckpt": 2, "copy.ckpt": 1, "file.ckpt": 0}
    assert len(fsspec.filesystem("s3").find(run)) == 11
    server.fails = lambda request: request["PATH_INFO"].endswith(".distcp")
    with pytest.raises(OSError, match="may be intact"):
        FILES.verify(f"{run}/copy.ckpt")


@pytest.mark.slow
@needs_fsdp2
def test_an_object_store_holds_the_old_or_the_new_one_at_every_moment(server):
    """The server stops answering after each number of changes in turn, which leaves what a kill would."""
    store, seen = ShardedStore(), set()
    for most in itertools.count():
        run, changes = f"{server.run}/{most}", []
        store.copy_checkpoint(str(RELEASED), f"{run}/last.ckpt")

        def fails(request, most=most, changes=changes):
            changes += [request] * (request["REQUEST_METHOD"] not in ("GET", "HEAD"))
            return len(changes) > most

        server.fails, done = fails, 0
        with contextlib.suppress(OSError):
            for done, name in enumerate(["last.ckpt", "new.ckpt"]):
                store.save_checkpoint(whole(done + 1), f"{run}/{name}")
            store.remove_checkpoint(f"{run}/last.ckpt")
        server.fails = None
        found = steps_in(run)
        assert max(found.values()) >= done
        store.remove_unfinished(run, depth=1)
        sizes = {name: 3 if step else 5 for name, step in found.items()}
        assert steps_in(run) == found and len(fsspec.filesystem("s3").find(run)) == sum(sizes.values())
        seen.add(tuple(sorted(found.values())))
        if len(changes) <= most:
            break
    assert seen == {(0,), (1,), (1, 2), (2,)}
