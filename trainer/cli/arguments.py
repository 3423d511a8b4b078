"""Every command's arguments and help. It imports no torch, so that `--help` answers at once."""

import argparse
from pathlib import Path

_STAGES = {
    "fit": "train a model, or resume its training",
    "validate": "run a model over the validation data",
    "test": "run a model over the test data",
    "predict": "run a model over the prediction data, and save what it returns",
}
_STAGE_OPTIONS = """\
settings:
  -c, --config FILE     a YAML file of settings; later files and flags win
  --model CLASS         a LightningModule, such as models.Net for ./models.py
  --data CLASS          a LightningDataModule
  --model.NAME VALUE    one setting; likewise --data.NAME and --trainer.NAME
  --ckpt_path PATH      a checkpoint, or "auto" for this run's latest
  --weights_only false  let the checkpoint run code as it loads
  --seed_everything N   the seed (default: 0)
{more}\
  --print_config        print every setting as YAML, and stop
  --help-all            list every option (imports torch)

example:
  restrike {stage} -c run.yaml --ckpt_path auto"""
_OUTPUT = "  --output FILE         a new file for the predictions, written by torch.save\n"
_BOX_FORMATS = ("xywh", "xyxy", "normalized_xywh", "normalized_xyxy")


def build_parser() -> argparse.ArgumentParser:
    """A command's `module` is the one that has its `run`."""
    parser = argparse.ArgumentParser(prog="restrike", description="A trainer that resumes bit for bit.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(module=module)
        return command

    for stage, summary in _STAGES.items():
        _stage_arguments(add(stage, "restrike.cli.stages", summary), stage)
    for name, (add_arguments, summary) in _TOOLS.items():
        add_arguments(add(name, f"restrike.cli.{name.replace('-', '_')}", summary))
    add("demo", "restrike.demo", "train on handwritten digits, kill the process, resume, and compare the weights")
    return parser


def _stage_arguments(parser: argparse.ArgumentParser, stage: str) -> None:
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [[-c] FILE] [--SETTING VALUE ...]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _STAGE_OPTIONS.format(stage=stage, more=_OUTPUT if stage == "predict" else "")
    parser.set_defaults(config_flags=[])


def _inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file, a sharded folder or an fsspec URL; no code from it is run")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every rank's position")
    parser.epilog = "Exit status: 0 if the file is intact, 1 if it is damaged, 2 if it cannot be read."


def _diff_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", help="a file, a sharded folder or an fsspec URL; no code from it is run")
    parser.add_argument("second", help="another one")
    parser.add_argument(
        "--only",
        action="append",
        metavar="PART",
        help="compare only this top-level key, such as state_dict; repeatable",
    )
    parser.add_argument("--all", action="store_true", help="also compare run ids, paths, clocks and log positions")
    parser.add_argument(
        "--lines", type=int, default=8, metavar="N", help="differences to list for each part (default: %(default)s)"
    )
    parser.epilog = "Exit status: 0 if they are the same, 1 if they differ, 2 if one is damaged or cannot be read."


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a sharded checkpoint, as a path or an fsspec URL")
    parser.add_argument("output", help="the file to write, such as model.ckpt")
    parser.add_argument(
        "--weights_only", choices=("true", "false"), default="true", help="false lets the folder run code as it loads"
    )
    parser.epilog = "Exit status: 0 if the file is written, 2 if it is not."


def _preview_arguments(parser: argparse.ArgumentParser) -> None:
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
    folder.add_argument("--keypoints", action="store_true", help="draw the keypoints of the COCO file too")
    folder.add_argument(
        "--mask-folder", metavar="FOLDER", help="the semantic masks of FOLDER's images, under the same names"
    )
    parser.set_defaults(config_flags=[])


def _check_resume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    forms = ("SCRIPT [its arguments]", "-m MODULE [its arguments]", "-c YAML [--SETTING VALUE ...]")
    parser.usage = "\n       ".join(f"%(prog)s [options] {form}" for form in forms)
    parser.epilog = "Exit status: 0 if every resume is exact, 1 if one diverges, 2 if the check could not be made."
    parser.add_argument("-c", "--config", action="append", default=[], metavar="YAML", help="a config, as for fit")
    parser.add_argument("--epochs", type=int, default=2, metavar="N", help="epochs of the brief run (default: 2)")
    parser.add_argument(
        "--batches", type=int, metavar="N", help="what its epochs are cut to (default: two updates and two batches)"
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help="batches in each longer run; 0 for none (default: 2000, or 30 seconds)"
    )
    parser.add_argument(
        "-m", dest="module_words", nargs=argparse.REMAINDER, help="a module and its own arguments, as for python -m"
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="NAME", help="something that may differ, named as reported"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its own arguments")
    parser.set_defaults(config_flags=[])


_TOOLS = {
    "inspect": (_inspect_arguments, "show where a checkpoint's run was, what the file holds, and whether it is intact"),
    "diff": (_diff_arguments, "show what differs between two checkpoints"),
    "export": (_export_arguments, "write a sharded checkpoint as one ordinary file"),
    "preview": (_preview_arguments, "draw one augmented batch, with its labels, boxes, masks and keypoints, as a PNG"),
    "check-resume": (_check_resume_arguments, "run a set-up briefly, unbroken and interrupted, and name what diverges"),
}
