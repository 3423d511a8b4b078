import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

from restrike.data import Pipeline, ops, readers
from restrike.testing import check_resume
from support import sweeps

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def data(tmp_path):
    """Ten noisy images, each with a bright square, as class folders, as COCO data and with masks."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for number in range(10):
        name, (x, y) = f"{number % 2}/{number}.jpg", rng.integers(0, 24, 2).tolist()
        pixels = rng.integers(0, 99, (48, 64, 3), np.uint8)
        pixels[y : y + 20, x : x + 20, number % 2] = 255
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / name)
        (tmp_path / "masks" / name).parent.mkdir(parents=True, exist_ok=True)
        mask = np.uint8(pixels[..., number % 2] == 255) * (1 + number % 2)
        Image.fromarray(mask).save((tmp_path / "masks" / name).with_suffix(".png"))
        images.append({"id": number, "file_name": name, "height": 48, "width": 64})
        if number:
            annotations.append({"image_id": number, "category_id": 3 + number % 2, "bbox": [x, y, 20, 20]})
    (tmp_path / "instances.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return {"photos": tmp_path / "photos", "masks": tmp_path / "masks", "instances": tmp_path / "instances.json"}


@pytest.fixture(autouse=True)
def restore_determinism():
    before = torch.are_deterministic_algorithms_enabled()
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize(
    ("script", "inputs"),
    [
        ("image_classifier.py", ["{photos}", "--val", "{photos}"]),
        ("coco_detector.py", ["{photos}", "{instances}"]),
        sweeps.slow("two_views.py", ["{photos}"]),
        sweeps.slow("semantic_segmentation.py", ["{photos}", "{masks}", "--classes=3"]),
    ],
)
def test_an_example_resumes_exactly_in_the_middle_of_an_epoch(tmp_path, data, script, inputs):
    main = runpy.run_path(str(EXAMPLES / script))["main"]

    def train(out, *more):
        steps = []
        settings = ["--size=32", "--batch-size=3", "--epochs=3", "--save-every=2", f"--out={tmp_path / out}"]

        with register_optimizer_step_post_hook(lambda *arguments: steps.append(1)):
            model = main([*(word.format(**data) for word in inputs), *settings, *more])
        return len(steps), model.state_dict()

    unbroken, stopped, resumed = train("unbroken"), train("broken", "--max-steps=7"), train("broken")
    # An epoch has four steps. The last save was after the sixth, or for the classifier, at the end.
    assert (unbroken[0], stopped[0], resumed[0]) == (12, 7, 5 if script == "image_classifier.py" else 6)
    assert not any(torch.equal(stopped[1][name], weights) for name, weights in unbroken[1].items() if "weight" in name)
    torch.testing.assert_close(resumed[1], unbroken[1], rtol=0, atol=0)
    report = check_resume(lambda: train("broken"), steps=0)
    assert report.verdict == "exact" and not report.notes


def test_the_segmenter_learns_where_the_squares_are(tmp_path, data):
    main = runpy.run_path(str(EXAMPLES / "semantic_segmentation.py"))["main"]
    model = main([str(data["photos"]), str(data["masks"]), "--classes=3", "--size=32", "--epochs=20"])
    steps = [ops.Decode(), ops.Resize(longer_side=40), ops.Normalize(0.45, 0.25)]
    (batch,) = Pipeline(readers.segmentation(data["photos"], data["masks"]), steps, batch_size=10).iterator()
    predicted = model(batch["image"]).argmax(1)
    for label in (1, 2):
        found, wanted = predicted == label, batch["mask"] == label
        assert (found & wanted).sum() / (found | wanted).sum() > 0.8
