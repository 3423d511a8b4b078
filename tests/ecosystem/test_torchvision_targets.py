"""Masks and keypoints that the built-in ops move, against torchvision's."""

import numpy as np
import pytest
import torch

from restrike.data import ops

tv_tensors = pytest.importorskip("torchvision.tv_tensors")
F = pytest.importorskip("torchvision.transforms.v2.functional")


def in_torchvision(op, target, size, rng):
    """The same step, with the same draws."""
    exact = F.InterpolationMode.NEAREST_EXACT
    if isinstance(op, ops.RandomFlip):
        return (F.vertical_flip if op.vertical else F.horizontal_flip)(target)
    if isinstance(op, ops.Resize):
        return F.resize(target, op.new_size(*size), exact)
    if isinstance(op, ops.Pad):
        rows, columns = op.size - size[0], op.size - size[1]
        padding = [columns // 2, rows // 2, columns - columns // 2, rows - rows // 2]
        return F.pad(target, padding, **({"fill": 255} if isinstance(target, tv_tensors.Mask) else {}))
    if isinstance(op, ops.CenterCrop):
        return F.center_crop(target, op.size)
    target = F.crop(target, *op.window(*size, rng))
    return F.resize(target, op.size, exact) if isinstance(op, ops.RandomResizedCrop) else target


@pytest.mark.parametrize(
    "op",
    [
        ops.RandomFlip(1),
        ops.RandomFlip(1, vertical=True),
        ops.Resize((224, 224)),
        ops.Resize(shorter_side=37),
        ops.Pad(301, centered=True),
        ops.CenterCrop((51, 64)),
        ops.RandomCrop((51, 64)),
        ops.RandomResizedCrop((96, 128)),
    ],
    ids=repr,
)
def test_masks_and_keypoints_agree(op):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        size = tuple(rng.integers(64, 300, 2).tolist())
        # Each pixel holds its own row and column, so a difference is a distance.
        mask, points = np.indices(size, np.float32), np.float32(rng.random((17, 2)) * size[::-1])
        sample = {"image": np.zeros(size, np.uint8), "mask": mask, "keypoints": points}
        for step in (ops.DeclareMask(), ops.DeclareKeypoints(flip_pairs=[]), op):
            sample = step(sample, np.random.default_rng(seed))
        their_mask, their_points = (
            in_torchvision(op, target, size, np.random.default_rng(seed)).as_subclass(torch.Tensor).numpy()
            for target in (tv_tensors.Mask(mask), tv_tensors.KeyPoints(points, canvas_size=size))
        )
        np.testing.assert_allclose(sample["keypoints"], their_points, rtol=0, atol=1e-3)
        distance = np.abs(sample["mask"] - their_mask)
        if isinstance(op, ops.Resize | ops.RandomResizedCrop):
            # Where a new pixel's centre lies exactly between two old ones, torch's float32 may take the other.
            _, _, *old = op.window(*size, np.random.default_rng(seed)) if hasattr(op, "window") else (0, 0, *size)
            for axis, (before, after) in enumerate(zip(old, distance.shape[1:], strict=True)):
                between = (2 * np.arange(after) + 1) * before % (2 * after) == 0
                assert (distance[axis].max(axis=1 - axis) <= between).all()
        else:
            assert not distance.any()
