"""`restrike export`: a sharded checkpoint as one ordinary file."""

import argparse
import pickle

from restrike.checkpoints.files import FileStore
from restrike.checkpoints.shards import layout
from restrike.cli.errors import InputError
from restrike.cli.text import printable
from restrike.durable import is_inside


def run(options: argparse.Namespace) -> int:
    store, folder, output = FileStore(), options.folder, options.output
    if layout.kind_of(output) == "directory" or is_inside(output, folder):
        raise InputError(f"{output} is a folder, or lies in {folder}. Name a file elsewhere, such as model.ckpt.")
    try:
        checkpoint = store.load_checkpoint(folder, weights_only=options.weights_only == "true")
    except pickle.UnpicklingError:
        raise InputError(
            f"{folder} holds objects whose loading could run code, which `restrike inspect` names. If you trust it, "
            "pass --weights_only false."
        ) from None
    store.save_checkpoint(checkpoint, output)
    print(f"Wrote {printable(output)}.")
    return 0
