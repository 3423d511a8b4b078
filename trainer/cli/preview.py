"""`restrike preview`: one augmented batch, from a folder or from a config's data module, as a PNG."""

import argparse
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from restrike.cli.errors import InputError
from restrike.cli.sheet import ImageBatch, check_target, write_sheet
from restrike.cli.text import printable
from restrike.cli.user_code import importable_user_code
from restrike.data import Pipeline, ops, readers
from restrike.data.targets import specs_of
from restrike.data.types import Sample

if TYPE_CHECKING:
    from restrike.compat.lightning import pl

_STAGES = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}
_OTHER_SETTINGS = ("model", "trainer", "optimizer", "lr_scheduler", "ckpt_path", "weights_only", "verbose", "output")


def run(options: argparse.Namespace) -> int:
    flags, config_flags = options.config_flags, [flag for path in options.config for flag in ("--config", path)]
    # FOLDER is not declared, or argparse would take the value of a --data.NAME flag for it.
    source = flags.pop(0) if flags and not flags[0].startswith("-") else None
    if source is not None and source.lower().endswith((".yaml", ".yml")):
        source, config_flags = None, ["--config", source, *config_flags]
    if min(options.epoch, options.batch) < 0:
        raise InputError("--epoch and --batch count from 0. Pass 0 or more.")
    check_target(options.output)
    if source is not None:
        if extra := config_flags + flags + (["--split"] if options.split != "train" else []):
            raise InputError(f"{extra[0]} does not go with a folder. Name a folder or a config, and see --help.")
        if not os.path.isdir(os.path.expanduser(source)):
            raise InputError(f"{source} is not a folder. Name a folder of images, or a config with -c.")
        batch = _from_pipeline(_folder_pipeline(source, options), options.epoch, options.batch)
    elif options.annotations or options.masks or options.keypoints or options.mask_folder or not config_flags + flags:
        raise InputError("Name a folder of images, with --annotations if they are COCO's, or else a config with -c.")
    else:
        batch = _from_config(config_flags + flags, options.split, options.epoch, options.batch)
    tiles = batch.tiles(options.box_format)
    write_sheet(tiles, options.output)
    print(f"Drew {len(tiles)} of the batch's {len(batch)} images in {printable(options.output)}.")
    if batch.is_stretched:
        print("Their values were not on a known scale, so the darkest is shown as black and the brightest as white.")
    return 0


def _folder_pipeline(root: str, options: argparse.Namespace) -> Pipeline:
    whole = [ops.Resize(longer_side=384), ops.Pad(384, centered=True)]
    if options.annotations is not None:
        if options.mask_folder is not None:
            raise InputError("--mask-folder does not go with --annotations. Pass one of them.")
        coco = readers.coco(root, options.annotations, masks=options.masks, keypoints=options.keypoints)
        flip = [] if options.keypoints and coco.flip_pairs is None else [ops.RandomFlip()]
        return Pipeline(coco, [ops.Decode(), *flip, *whole], batch_size=16, shuffle=True)
    if options.masks or options.keypoints:
        flag = "--masks" if options.masks else "--keypoints"
        raise InputError(f"{flag} draws those of a COCO file. Name it with --annotations.")
    if options.mask_folder is not None:
        pairs = readers.segmentation(root, options.mask_folder, skip_unpaired=True)
        return Pipeline(pairs, [ops.Decode(), ops.RandomFlip(), *whole], batch_size=16, shuffle=True)
    steps = [ops.Decode(), ops.RandomResizedCrop(224), ops.RandomFlip()]
    return Pipeline(readers.file(root), steps, batch_size=16, shuffle=True)


def _from_config(flags: Sequence[str], split: str, epoch: int, number: int) -> ImageBatch:
    with importable_user_code(flags):
        from restrike.compat.lightning import is_overridden
        from restrike.data.sources.recipe import pipeline_of

        data = _data_module(flags)
        data.prepare_data()
        data.setup(_STAGES[split])
        hook = f"{split}_dataloader"
        loader = getattr(data, hook)() if is_overridden(hook, data) else None
        while isinstance(loader, list | tuple | Mapping):
            loader = next(iter(loader.values() if isinstance(loader, Mapping) else loader), None)
        if loader is None:
            raise InputError(f"{type(data).__name__} has no {split} data. Choose another --split.")
        pipeline = pipeline_of(loader)
        return _from_loader(loader, epoch, number) if pipeline is None else _from_pipeline(pipeline, epoch, number)


def _from_loader(loader: Iterable[object], epoch: int, number: int) -> ImageBatch:
    if epoch:
        raise InputError(f"--epoch needs a Pipeline, and this data comes from a {type(loader).__name__}. Drop it.")
    batch = next(itertools.islice(loader, number, None), None)
    if batch is None:
        raise InputError(f"--batch {number} is past the end of the data. Pass a lower number.")
    if not isinstance(batch, Mapping):
        batch = dict(zip(("image", "label"), batch if isinstance(batch, list | tuple) else [batch], strict=False))
    if isinstance(target := batch.get("label"), Mapping):  # as a detector's, with `boxes` and `labels`
        batch = {"image": batch.get("image"), **target}
    classes = getattr(getattr(loader, "dataset", None), "classes", ())
    return ImageBatch(dict(batch), classes, box_format=None, normalize=None)


def _from_pipeline(pipeline: Pipeline, epoch: int, number: int) -> ImageBatch:
    notes = []

    def note_formats(sample: Sample, rng: np.random.Generator) -> Sample:
        notes.append((sample.get("box_format"), specs_of(sample)))  # which a batch leaves out
        return sample

    noting = pipeline.replace(ops=[*pipeline.ops, note_formats], num_threads=0, num_workers=0)
    with noting.iterator(output="numpy") as iterator:
        if number >= len(iterator):
            raise InputError(f"--batch {number} is past the end of the epoch. Pass 0 to {len(iterator) - 1}.")
        iterator.seek(epoch, number * (pipeline.batch_size or 0))
        batch = next(iterator)
    normalize = next((op for op in reversed(pipeline.ops) if isinstance(op, ops.Normalize)), None)
    box_format, specs = notes[0]
    return ImageBatch(batch, getattr(pipeline.reader, "classes", ()), box_format, normalize, specs)


def _data_module(flags: Sequence[str]) -> "pl.LightningDataModule":
    """Builds the config's `data` and nothing else, so that no model is made and no hardware is asked for."""
    import jsonargparse

    from restrike.cli import parsing
    from restrike.compat.lightning import pl
    from restrike.data import PipelineDataModule  # noqa: F401 (a config may name an imported class without its module)

    with parsing.reading_config():
        parser = jsonargparse.ArgumentParser(prog="restrike preview", exit_on_error=False, allow_abbrev=False)
        parser.add_argument("--config", action="config")
        parser.add_argument("--seed_everything", type=bool | int, default=0)
        parser.add_subclass_arguments(pl.LightningDataModule, "data", required=True, fail_untyped=False)
        for name in _OTHER_SETTINGS:
            parser.add_argument(f"--{name}", type=_unread)
        config = parser.parse_args(list(flags))
        if config.seed_everything is not False:
            pl.seed_everything(None if config.seed_everything is True else config.seed_everything, workers=True)
        return parser.instantiate(jsonargparse.Namespace(data=config.data)).data


def _unread(value: object) -> None:
    return None
