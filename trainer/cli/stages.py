"""`restrike fit`, `validate`, `test` and `predict`: their short help, which needs no torch."""

import argparse

SUMMARIES = {
    "fit": "train a model, or resume its training",
    "validate": "run a model over the validation data",
    "test": "run a model over the test data",
    "predict": "run a model over the prediction data, and save what it returns",
}
_OPTIONS = """\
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


def add_arguments(parser: argparse.ArgumentParser, stage: str) -> None:
    parser.usage = "%(prog)s [[-c] FILE] [--SETTING VALUE ...]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "settings:\n" + _OPTIONS.format(stage=stage, more=_OUTPUT if stage == "predict" else "")
    parser.set_defaults(config_flags=[])


def run(options: argparse.Namespace) -> int:
    from restrike.cli.user_code import importable_user_code

    flags = ["--help" if flag == "--help-all" else flag for flag in options.config_flags]
    if flags and not flags[0].startswith("-"):
        flags.insert(0, "--config")
    with importable_user_code(flags):
        from restrike.cli.configured_run import ConfiguredRun

        ConfiguredRun(options.command, flags).run()
    return 0
