import csv
from collections import defaultdict

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def history(folder):
    """Every value of every name, as written, read by the formats' own readers."""
    values = defaultdict(list)
    for path in folder.glob("metrics.csv"):
        for row in csv.DictReader(path.read_text().splitlines()):
            for name, value in row.items():
                values[name] += [(row["step"], value)] if value else []
    for path in sorted(folder.rglob("*tfevents*"), key=lambda path: (path.name.split(".")[3], int(path.suffix[1:]))):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                values[value.tag] += [(event.step, value.simple_value)] if value.HasField("simple_value") else []
    return {name: series for name, series in values.items() if series}
