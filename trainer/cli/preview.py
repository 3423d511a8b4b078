"""`restrike preview`: one augmented batch as a PNG."""

import argparse
import os
from pathlib import Path

from restrike.cli.errors import InputError
from restrike.cli.text import printable

_BOX_FORMATS = ("xywh", "xyxy", "normalized_xywh", "normalized_xyxy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.usage = "%(prog)s (FOLDER [--annotations JSON] | -c FILE [--data.NAME VALUE ...]) [options]"
    parser.add_argument("-c", "--config", action="append", default=[], metavar="FILE", help="a config, as for fit")
    parser.add_argument("-o", "--output", type=Path, default="preview.png", metavar="PNG", help="default: %(default)s")
    parser.add_argument("--split", choices=("train", "val", "test", "predict"), default="train", help="default: train")
    parser.add_argument("--epoch", type=int, default=0, metavar="N", help="of a pipeline (default: 0)")
    parser.add_argument("--batch", type=int, default=0, metavar="N", help="which batch of that epoch (default: 0)")
    parser.add_argument("--box-format", choices=_BOX_FORMATS, help="for boxes whose reader does not state it")
    folder = parser.add_argument_group("FOLDER", "A folder of images per class, or the images of a COCO file.")
    folder.add_argument("--annotations", metavar="JSON", help="the COCO file")
    folder.add_argument("--masks", action="store_true", help="draw its masks too")
    parser.set_defaults(config_flags=[])


def run(options: argparse.Namespace) -> int:
    from restrike.cli import batches, sheet

    flags, config_flags = options.config_flags, [flag for path in options.config for flag in ("--config", path)]
    # FOLDER is not declared, or argparse would take the value of a --data.NAME flag for it.
    source = flags.pop(0) if flags and not flags[0].startswith("-") else None
    if source is not None and source.lower().endswith((".yaml", ".yml")):
        source, config_flags = None, ["--config", source, *config_flags]
    if min(options.epoch, options.batch) < 0:
        raise InputError("--epoch and --batch count from 0. Pass 0 or more.")
    sheet.check_target(options.output)
    if source is not None:
        if extra := config_flags + flags + (["--split"] if options.split != "train" else []):
            raise InputError(f"{extra[0]} does not go with a folder. Name a folder or a config, and see --help.")
        if not os.path.isdir(os.path.expanduser(source)):
            raise InputError(f"{source} is not a folder. Name a folder of images, or a config with -c.")
        pipeline = batches.folder_pipeline(source, options.annotations, masks=options.masks)
        batch = batches.from_pipeline(pipeline, options.epoch, options.batch)
    elif options.annotations or options.masks or not config_flags + flags:
        raise InputError("Name a folder of images, with --annotations if they are COCO's, or else a config with -c.")
    else:
        batch = batches.from_config(config_flags + flags, options.split, options.epoch, options.batch)
    pictures = batch.pictures(sheet.MOST_TILES, options.box_format)
    sheet.write(pictures, options.output)
    print(f"Drew {len(pictures)} of the batch's {len(batch)} images in {printable(options.output)}.")
    if batch.is_stretched:
        print("Their values were not on a known scale, so the darkest is shown as black and the brightest as white.")
    return 0
