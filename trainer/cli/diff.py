"""`restrike diff`: what differs between two checkpoints."""

import argparse
from collections import Counter

from restrike.cli.errors import InputError
from restrike.cli.text import printable

DIFFERENT = 1  # the exit status
_MOST_PARTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", help="a file or an fsspec URL; no code from it is run")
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


def run(options: argparse.Namespace) -> int:
    from restrike.cli.comparison import differences
    from restrike.cli.reading import migrated, open_checkpoint

    if options.lines < 0:
        raise InputError(f"--lines {options.lines} is negative. Pass 0 or more.")
    counts: Counter[str] = Counter()
    with open_checkpoint(options.first) as first, open_checkpoint(options.second) as second:
        contents = [migrated(first.checkpoint, options.first), migrated(second.checkpoint, options.second)]
        if options.only:
            keys = list(dict.fromkeys(map(str, [*first.checkpoint, *second.checkpoint])))
            if unknown := [part for part in options.only if part not in keys]:
                raise InputError(f"Neither file has {unknown[0]!r}. Give --only one of {keys[:_MOST_PARTS]}.")
            contents = [{key: part for key, part in one.items() if str(key) in options.only} for one in contents]
        for place, description in differences(contents[0], contents[1], incidental=options.all):
            part = place[0] if place[0] in counts or len(counts) < _MOST_PARTS else "other parts"
            counts[part] += 1
            if counts[part] <= options.lines:
                print(f"{printable('.'.join(place), 160)}: {printable(description, 240)}")
    if not counts:
        print("The same." if options.all else "The same, leaving aside run ids, paths, clocks and log positions.")
        return 0
    by_part = ", ".join(f"{count} in {printable(part, 60)}" for part, count in counts.items())
    more = " --lines lists more." if max(counts.values()) > options.lines else ""
    print(f"{counts.total()} difference(s): {by_part}.{more}")
    return DIFFERENT
