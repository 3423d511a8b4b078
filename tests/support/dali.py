"""DALI graphs over a few tiny images, and a module that trains on their batches."""

import json
from functools import partial

import cv2
import numpy as np
import torch

from restrike.data.dali import DALIPipeline
from support.runs import Recorder


def file_graph(**defaults):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(**defaults)
    def graph(root, reader=(), decoder="cpu", shard_id=0, num_shards=1):
        sharding = {"shard_id": shard_id, "num_shards": num_shards}
        files, labels = fn.readers.file(file_root=str(root), name="Reader", **sharding, **dict(reader))
        images = fn.random_resized_crop(fn.decoders.image(files, device=decoder), size=(2, 2))
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    return graph


def coco_graph():
    from nvidia.dali import fn, pipeline_def

    @pipeline_def
    def graph(root, reader=(), shard_id=0, num_shards=1):
        files, boxes, labels, ids = fn.readers.coco(
            file_root=str(root),
            annotations_file=str(root / "annotations.json"),
            image_ids=True,
            ratio=True,
            shard_id=shard_id,
            num_shards=num_shards,
            name="Reader",
            **dict(reader),
        )
        images = fn.random_resized_crop(fn.decoders.image(files), size=(2, 2))
        return images, fn.bb_flip(boxes, horizontal=fn.random.coin_flip()), labels, ids

    return graph


class Samples:
    """Image n is alone in folder n, so `id` tells a sample in both kinds of pipeline. It has n % 3 boxes."""

    file_graph = staticmethod(file_graph)

    def __init__(self, root, count):
        self.root = root
        images, boxes = [], []
        for number in range(count):
            path = root / f"{number:02}" / "image.jpg"
            path.parent.mkdir(parents=True)
            cv2.imwrite(str(path), np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8))
            images.append({"id": number, "file_name": f"{number:02}/image.jpg", "width": 16, "height": 16})
            for box in range(number % 3):
                boxes.append({"id": len(boxes), "image_id": number, "category_id": box + 1, "bbox": [box, 2, 4, 8]})
        categories = [{"id": 1}, {"id": 2}]
        (root / "annotations.json").write_text(
            json.dumps({"images": images, "annotations": boxes, "categories": categories})
        )

    def file(self, reader=(), **options):
        graph = partial(file_graph(), self.root, reader)
        return DALIPipeline(graph, ["image", "id"], **{"reader_name": "Reader", "num_threads": 1, **options})

    def coco(self, reader=(), **options):
        graph = partial(coco_graph(), self.root, reader)
        return DALIPipeline(graph, ["image", "boxes", "labels", "id"], **{"num_threads": 1, **options})

    def ready_built(self, output="torch", policy="PARTIAL", reader=(), shard=(0, 1), batch_size=3, seed=0, **options):
        from importlib import import_module

        plugin = import_module(f"nvidia.dali.plugin.{'pytorch' if output == 'torch' else 'jax'}")
        policy = import_module("nvidia.dali.plugin.base_iterator").LastBatchPolicy[policy]
        settings = {"batch_size": batch_size, "seed": seed, "num_threads": 1, "device_id": None}
        pipe = file_graph()(self.root, {"pad_last_batch": True, **dict(reader)}, "cpu", *shard, **settings)
        return plugin.DALIGenericIterator(
            pipe, ["image", "id"], reader_name="Reader", last_batch_policy=policy, **options
        )


class Model(Recorder):
    def __init__(self, train, val=list):
        super().__init__(train, val)
        self.evaluated = []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        batch = batch[0] if isinstance(batch, list) else batch
        batch = {name: torch.tensor(value.tolist()) for name, value in batch.items()}
        ids, x = batch["id"][:, 0], batch["image"].flatten(1)[:, :4] / 255
        if "boxes" in batch:
            x = x + batch["boxes"].flatten(1).sum(1, keepdim=True)
        if not self.trainer.training:
            self.evaluated += ids.tolist()
        return {"x": x, "y": ids % 2, "index": ids}
