"""Runs each Python block of the README and the docs as it stands, and follows their links."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from restrike import LightningModule, ResumeWarning, Trainer
from restrike.data import Pipeline, readers
from restrike.plugins import DDPPlugin
from support.tars import write_tar

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
FENCED = re.compile(r"^( *)```(\w*).*?\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
# Blocks that have a test, each known by its page and some of its text. `block` adds to them.
CLAIMED = [("docs/checking.md", "def test_it_resumes")]  # run by tests/testing/test_check_scripts.py
CLAIMED += [("docs/ray.md", "TorchTrainer(train")]  # run by tests/ecosystem/test_ray.py
CLAIMED += [("docs/tutorial.md", "class Regression")]  # this and the next are run by tests/test_docs_scripts.py
CLAIMED += [("docs/hardware.md", 'strategy="ddp"'), ("docs/hardware.md", 'strategy="fsdp2"')]

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:You defined a `validation_step`")


def blocks_of(page):
    """Each is led by empty lines, so that a traceback gives the page's own line numbers."""
    text = PAGES[page]
    return [
        "\n" * text.count("\n", 0, match.start(3)) + re.sub(f"(?m)^{match[1]}", "", match[3])
        for match in FENCED.finditer(text)
        if match[2] in ("python", "py")
    ]


def execute(page, code, **given):
    names = {"__name__": "__main__", **given}
    exec(compile(code, ROOT / page, "exec"), names)
    return names


def block(page, text):
    """Gives a test `run(**names)`, which runs the block of `page` that holds `text` and returns its names."""
    CLAIMED.append((page, text))

    def run(**given):
        (code,) = (code for code in blocks_of(page) if text in code)
        return execute(page, code, **given)

    return pytest.mark.parametrize("run", [run], ids=[page])


@pytest.fixture
def trainers(monkeypatch):
    """Every Trainer that is made, since a block need not name its own."""
    made, make = [], Trainer.__init__

    def noting(self, *args, **kwargs):
        make(self, *args, **kwargs)
        made.append(self)

    monkeypatch.setattr(Trainer, "__init__", noting)
    return made


class Recorder(LightningModule):
    """Stands for the reader's `model`. It takes any batch, and keeps the shapes that it was given."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch, batch_idx):
        self.trained.append(shapes(batch))
        return (self.weight - 1).square()

    def validation_step(self, batch, batch_idx):
        self.validated.append(shapes(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def shapes(batch):
    return {
        field: tuple(value.shape) for field, value in (batch if isinstance(batch, dict) else {"x": batch[0]}).items()
    }


def write_photos(root, count):
    """Files 0.jpg and so on, in the class folders 0 and 1 by turns."""
    jpeg = cv2.imencode(".jpg", np.full((24, 32, 3), 128, np.uint8))[1].tobytes()
    for number in range(count):
        path = Path(root, str(number % 2), f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg)


def numbers(count, batch_size):
    return Pipeline(readers.arrays(x=range(count)), batch_size=batch_size, shuffle=True)


def quiet_trainer(**flags):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(**off, **flags)


@block("README.md", "class Regression")
def test_the_first_example_runs_and_then_resumes(run):
    first, second = run()["trainer"], run()["trainer"]
    assert first.ckpt_path is None and second.ckpt_path.endswith("step=350.ckpt")
    assert first.model.net[0].weight.tolist() == second.model.net[0].weight.tolist()


@block("docs/data.md", "PipelineDataModule(train=train, val=val)")
def test_pipelines_feed_training_and_validation(run):
    write_photos("photos/train", 5)
    write_photos("photos/val", 3)
    model = run(model=Recorder())["model"]
    assert model.trained == [{"image": (5, 3, 64, 64), "label": (5,), "index": (5,)}] * 10
    assert model.validated[-1]["image"] == (3, 3, 64, 64)


@block("docs/data.md", "def add_noise")
def test_the_own_op_repeats_its_noise_and_spares_the_data(run):
    x = np.zeros((8, 100), np.float32)
    pipeline = Pipeline(readers.arrays(x=x), [run()["add_noise"]], batch_size=8, num_threads=0)
    first, again = (next(pipeline.iterator("numpy"))["x"] for _ in range(2))
    assert first.std() == pytest.approx(0.1, abs=0.02)
    assert np.array_equal(first, again) and not x.any()


@block("docs/data.md", "iterator.load_state_dict")
def test_an_iterator_goes_on_from_its_state(run):
    names = run()
    assert json.loads(json.dumps(names["state"])) == names["state"]
    assert [len(batch["x"]) for batch in names["rest"]] == [4, 2]
    assert sorted(torch.cat([batch["x"] for batch in (names["first"], *names["rest"])]).tolist()) == list(range(10))


@block("docs/images.md", "RandomResizedCrop(224)")
def test_the_image_pipeline_gives_its_shape_and_trains(run):
    write_photos("photos/train", 3)
    names = run()
    assert names["batch"]["image"].shape == (3, 3, 224, 224) and names["trainer"].global_step == 2


@block("docs/targets.md", "readers.segmentation(")
def test_the_masks_take_the_shape_of_their_images(run):
    write_photos("images", 1)
    Path("masks/0").mkdir(parents=True)
    cv2.imwrite("masks/0/0.png", np.full((24, 32), 5, np.uint8))
    mask = next(run()["train"].iterator())["mask"]
    assert mask.shape == (1, 128, 128) and mask.unique().tolist() == [5]


@block("docs/images.md", "readers.coco(")
def test_the_boxes_move_with_the_image(run):
    write_photos("train2017", 1)
    document = {
        "images": [{"id": 7, "file_name": "0/0.jpg", "height": 24, "width": 32}],
        "annotations": [{"image_id": 7, "category_id": 3, "bbox": [8, 6, 16, 12]}],  # a flip leaves it in place
    }
    Path("instances_train2017.json").write_text(json.dumps(document))
    with run()["detection"].iterator() as objects:
        batch = next(objects)
    assert batch["image"].shape == (1, 3, 640, 640)
    assert batch["boxes"].tolist() == [[[160, 120, 480, 360]]] and batch["labels"].tolist() == [[3]]


@block("docs/sampling.md", "readers.mix(")
def test_the_mix_keeps_its_shares(run):
    write_photos("photos/train", 7)
    write_photos("drawings/train", 9)
    names = run()
    assert np.bincount(names["reader"].source_of(next(names["train"].iterator())["index"])).tolist() == [12, 4]


@block("docs/tar.md", "captioned")
def test_the_chosen_parts_get_their_names(run):
    write_tar("shards/0.tar", {"a.png": b"pixels", "a.txt": b"a cat", "a.cls": b"7"})
    assert run()["captioned"][0] == {"image": b"pixels", "caption": "a cat", "key": "a"}


@block("docs/tar.md", "{000..003}")
def test_the_shards_give_images_and_labels(run):
    write_photos("photos", 1)
    for number in range(4):
        write_tar(f"shards/train-00{number}.tar", {"a.jpg": Path("photos/0/0.jpg").read_bytes(), "a.cls": b"7"})
    batch = next(run()["train"].iterator())
    assert batch["image"].shape == (4, 64, 64, 3) and batch["label"].tolist() == [7] * 4


@block("docs/images.md", "skip_broken=True")
def test_broken_files_are_listed_and_then_excluded(run):
    write_photos("photos/train", 4)
    Path("photos/train/1/3.jpg").write_bytes(b"no image")
    with pytest.warns(UserWarning, match="Skipping 1 of 4 images"):
        reader = run()["reader"]
    assert list(json.loads(Path("broken.json").read_text())) == ["1/3.jpg"]
    assert len(reader) == 3 and list(reader.skipped) == ["1/3.jpg"]


@block("docs/dali.md", "@pipeline_def")
def test_the_dali_graph_trains(run):
    pytest.importorskip("nvidia.dali", reason="needs the dali extra")
    write_photos("photos", 5)
    model = run(model=Recorder())["model"]
    assert model.trained == [{"image": (5, 3, 224, 224), "label": (5, 1), "index": (5,)}] * 3


@block("docs/jax.md", "@data_iterator")
def test_the_jax_iterator_is_sharded_and_goes_on(run):
    pytest.importorskip("jax", reason="needs the jax extra")
    write_photos("photos", 260)
    names = run()
    assert shapes(names["batch"]) == {"image": (256, 224, 224, 3), "label": (256,)}
    assert names["batch"]["image"].sharding == names["sharding"]
    with names["it"] as it:
        assert [int(it.is_nonpadding.sum()) for _ in it] == [4]


@block("docs/jax.md", "class Classifier(JaxModule)")
def test_the_jax_module_learns(run):
    pytest.importorskip("optax", reason="needs the jax extra")
    trainer = run()["trainer"]
    assert trainer.global_step == 48 and trainer.callback_metrics["val_accuracy"] > 0.9


@block("docs/reference/jax.md", "def on_before_batch_transfer")
def test_a_changing_value_reaches_the_jitted_loss(run):
    optax = pytest.importorskip("optax", reason="needs the jax extra")
    from restrike import JaxModule

    class Annealed(JaxModule):
        on_before_batch_transfer = run()["on_before_batch_transfer"]

        def loss(self, params, batch, key):
            return params * batch["beta"]

        def configure_optimizers(self):
            return optax.sgd(1)

    model = Annealed(np.zeros((), np.float32))
    quiet_trainer(max_epochs=3, devices=1).fit(model, numbers(4, 4))
    assert float(model.params) == pytest.approx(-(0.0 + 0.1 + 0.2))


@pytest.mark.parametrize("data", [numbers(12, 2), DataLoader(TensorDataset(torch.zeros(12)), 2)], ids=["pipe", "torch"])
@block("docs/plugins.md", "class Tripled")
def test_the_reset_hook_triples_the_batch(run, data):
    trainer, model = quiet_trainer(max_epochs=1, plugins=[run()["Tripled"]()]), Recorder()
    trainer.fit(model, data)
    assert [batch["x"] for batch in model.trained] == [(6,), (6,)] and trainer.estimated_stepping_batches == 2


@block("docs/plugins.md", "class ThreeUpdates")
def test_the_plugin_makes_three_updates_for_each_batch(run):
    trainer, model = quiet_trainer(max_epochs=1, plugins=[run()["ThreeUpdates"]()]), Recorder()
    trainer.fit(model, DataLoader(TensorDataset(torch.zeros(12)), 6))
    assert model.trained == [{"x": (2,)}] * 6 and trainer.global_step == trainer.estimated_stepping_batches == 6
    assert model.weight.item() == pytest.approx(1 - 0.98**6)


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="would start pytest again for each GPU")
@block("docs/cluster.md", 'strategy="ddp"')
def test_the_cluster_script_runs_as_one_rank_and_then_resumes(run, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    try:
        first, second = (run()["trainer"] for _ in range(2))
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    assert type(first.training_type_plugin) is DDPPlugin
    assert second.ckpt_path.endswith("step=100.ckpt") and second.global_step == 128
    assert torch.equal(first.lightning_module.layer.weight, second.lightning_module.layer.weight)


@block("docs/streams.md", "class NextByte")
def test_the_text_stream_resumes_by_fast_forward(run, monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("".join(f"line {number}\n" for number in range(16 * 28)))
    first = run()["trainer"]
    with pytest.warns(ResumeWarning, match="resumes by fast-forward"):
        second = run()["trainer"]
    assert second.ckpt_path.endswith("step=50.ckpt") and second.global_step == 56
    assert torch.equal(first.model.logits.weight, second.model.logits.weight)


@pytest.mark.filterwarnings("error::restrike.ResumeWarning")
@block("docs/streams.md", "class Chunks")
def test_the_own_stream_resumes_with_no_fast_forward(run):
    class Noting(Recorder):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(batch["tokens"][0, 0].item())

    Path("a.txt").write_bytes(bytes(range(256)))
    chunks, seen = run()["Chunks"], []
    stopped = quiet_trainer(max_steps=2)
    stopped.fit(Noting(), DataLoader(chunks("a.txt")))
    stopped.save_checkpoint("last.ckpt")
    quiet_trainer(max_epochs=2).fit(Noting(), DataLoader(chunks("a.txt")), ckpt_path="last.ckpt")
    assert seen == [0, 64, 128, 192] * 2


@block("docs/sweeps.md", "for number, (train, val)")
def test_each_fold_trains_once(run):
    folds = [(numbers(size, 2), numbers(2, 2)) for size in (4, 6)]
    assert len(run(Model=Recorder, folds=folds)["model"].trained) == 30
    with pytest.warns(UserWarning, match="trained nothing"):
        assert run(Model=Recorder, folds=folds)["model"].weight.item() == pytest.approx(1 - 0.98**30)


@block("docs/frameworks.md", "restrike.install(")
def test_a_library_gets_our_trainer(run):
    class Library:
        def fit(self, table):
            self.trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
            self.trainer.fit(Recorder(), table)

    first, second = (run(forecaster=Library(), table=numbers(150, 1))["forecaster"].trainer for _ in range(2))
    assert [len(trainer.lightning_module.trained) for trainer in (first, second)] == [150, 50]


@pytest.mark.parametrize("page", PAGES)
def test_every_other_block_runs_by_itself(page, trainers):
    """Such a block has no files or names given to it. It must assert its own outcome, or make a Trainer."""
    blocks, claims = blocks_of(page), [text for claimed, text in CLAIMED if claimed == page]
    assert len(blocks) == len(re.findall(r"(?i)```\s*py", PAGES[page])), "a block's fence is malformed"
    assert [sum(text in code for code in blocks) for text in claims] == [1] * len(claims)
    for code in blocks:
        if not any(text in code for text in claims):
            trainers.clear()
            execute(page, code)
            assert trainers or re.search(r"(?m)^assert ", code), f"Give this block a test:\n{code.lstrip()}"
            assert all(trainer.state.finished for trainer in trainers if trainer.lightning_module is not None)


def prose(text):
    return FENCED.sub("", text)


def anchors(path):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ +(.*?) *$", prose(path.read_text(encoding="utf-8")))
    slugs = [re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{earlier}" if (earlier := slugs[:at].count(slug)) else slug for at, slug in enumerate(slugs)}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    path = (ROOT / page).parent / name if name else ROOT / page
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_scripts_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(PAGES[page])))
    assert [link for link in links if not resolves(page, link)] == []
    scripts = re.findall(r"\b(?:examples|benchmarks)/\w+\.\w+", PAGES[page])
    assert [script for script in scripts if not (ROOT / script).is_file()] == []


@block("docs/transforms.md", 'into="local"')
def test_multi_crop_gives_views_of_two_sizes(run):
    write_photos("photos/train", 4)
    assert run()["batch"].keys() == {"image", "local", "label", "index"}


@block("docs/transforms.md", "import albumentations")
def test_a_librarys_transform_runs_between_built_in_ops(run):
    pytest.importorskip("albumentations")
    write_photos("photos/train", 4)
    assert next(run()["train"].iterator())["image"].shape == (4, 3, 64, 64)


@block("docs/architecture.md", "register_component")
def test_the_component_of_the_architecture_page_is_saved(run):
    model, trainer = Recorder(), Trainer(max_epochs=1, logger=False, enable_progress_bar=False)
    model.temperature = 0.5
    run(trainer=trainer, model=model, loader=numbers(8, 4))
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert saved["restrike"]["ranks"][0]["components"]["temperature"] == {"value": 0.5}


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`((?:trainer|plugins|accelerators|data|tests)/[\w/.]*)`", PAGES["docs/architecture.md"])
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


@block("docs/loggers.md", "WandbLogger(")
def test_the_wandb_script_goes_on_in_its_run(run):
    wandb, ids = pytest.importorskip("wandb"), []
    for _ in range(2):
        ids.append(run(model=Recorder(), loader=numbers(4, 2))["logger"].version)
        wandb.finish()
    wandb.teardown()
    assert ids[0] == ids[1]


@block("docs/workers.md", "worker_pids")
def test_the_workers_give_the_batches_of_this_process(run):
    names = run()
    with names["noisy"].replace(num_workers=0).iterator("numpy") as here:
        assert [batch["x"].tolist() for batch in names["batches"]] == [batch["x"].tolist() for batch in here]


@block("docs/workers.md", "class Blur")
def test_the_op_that_prefers_processes_loads(run):
    blur = run()["Blur"]()
    with Pipeline(readers.arrays(x=range(4)), [blur], batch_size=4).iterator("numpy") as iterator:
        assert blur.prefers_processes and next(iterator)["x"].tolist() == [0, 1, 2, 3]
