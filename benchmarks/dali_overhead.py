"""The rate of `DALIPipeline` over that of DALI's own iterator, on the same graph.

python benchmarks/dali_overhead.py PHOTOS    # a folder with one folder of JPEGs for each class
"""

import argparse
import gc
import time
from functools import partial
from itertools import chain, repeat

from common import report_rounds
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

from restrike.data.dali import DALIPipeline


@pipeline_def
def training_graph(folder, decoder):
    files, labels = fn.readers.file(file_root=folder, random_shuffle=True, pad_last_batch=True, name="Reader")
    images = fn.resize(fn.decoders.image_random_crop(files, device=decoder), size=(224, 224))
    return fn.crop_mirror_normalize(images, mean=[128.0], std=[64.0], mirror=fn.random.coin_flip()), labels


def rate(make_iterator, epochs):
    """Images a second after the first batch. Each run has a new iterator, so that nothing else is prefetching."""
    batches = chain.from_iterable(repeat(make_iterator(), epochs))
    next(batches)
    start = time.perf_counter()
    images = sum(len((batch[0] if isinstance(batch, list) else batch)["label"]) for batch in batches)
    return images / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--decoder", choices=["cpu", "mixed"], default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--epochs", type=int, default=2, help="in each round")
    options = parser.parse_args()

    graph, names = partial(training_graph, options.folder, options.decoder), ["image", "label"]
    settings = {"batch_size": options.batch_size, "num_threads": options.threads, "seed": 0}
    same_epochs = {"reader_name": "Reader", "auto_reset": True, "last_batch_policy": LastBatchPolicy.PARTIAL}
    contenders = {
        "DALIGenericIterator": lambda: DALIGenericIterator(graph(**settings), names, **same_epochs),
        "DALIPipeline": DALIPipeline(graph, names, **settings).iterator,
    }
    for make_iterator in contenders.values():
        rate(make_iterator, 1)  # warm-up
        gc.collect()
    rates = {name: [] for name in contenders}
    for number in range(options.rounds):
        for name in sorted(contenders, reverse=bool(number % 2)):
            rates[name].append(rate(contenders[name], options.epochs))
            gc.collect()  # which stops its threads
    pairs = list(zip(rates["DALIPipeline"], rates["DALIGenericIterator"], strict=True))
    report_rounds("DALIPipeline", "DALIGenericIterator", pairs, "images/s", at_least=0.97)


if __name__ == "__main__":
    main()
