"""What the benchmarks share: a Trainer that says nothing, and one way to print a ratio beside its peer."""

import contextlib
import io
import logging
import statistics
import warnings

BARE = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}


@contextlib.contextmanager
def quietly():
    """Progress bars are still drawn, into memory."""
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def report(title, ours, peer, theirs, unit, *, ratio=None, at_most=None, at_least=None):
    ratio = ours / theirs if ratio is None else ratio
    target = ""
    if at_most is not None:
        target = f"  [at most {at_most}: {'holds' if ratio <= at_most else 'MISSED'}]"
    if at_least is not None:
        target = f"  [at least {at_least}: {'holds' if ratio >= at_least else 'MISSED'}]"
    print(f"{title}: {ours:.4g} {unit}; {peer}: {theirs:.4g} {unit}; ratio {ratio:.3f}{target}", flush=True)


def report_rounds(title, peer, pairs, unit, **target):
    """Each pair is one round's (ours, theirs). The median of their ratios is steadier than the ratio of two medians."""
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    report(title, ours, peer, theirs, unit, ratio=statistics.median(mine / other for mine, other in pairs), **target)
