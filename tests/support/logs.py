import csv
import json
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


def wandb_history(root):
    """By run id, then by name: every (step, value) in the offline files of all its starts."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = defaultdict(lambda: defaultdict(list))
    for path in sorted(root.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.parent.name):
        values, data, at, record = runs[path.stem.removeprefix("run-")], path.read_bytes(), 7, b""
        while at + 7 <= len(data):  # a LevelDB log, for which W&B has no reader in Python
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4) and at <= len(data):
                row = {
                    item.nested_key[0]: json.loads(item.value_json) for item in Record.FromString(record).history.item
                }
                for name in (name for name in row if not name.startswith("_") and "trainer/global_step" in row):
                    values[name].append((row["trainer/global_step"], row[name]))
                record = b""
            at += -at % 32768 if -at % 32768 < 7 else 0
    return runs


def mlflow_history(uri):
    """By run id, then by name: every (step, value), from all experiments."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return {
        run.info.run_id: {
            name: sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))
            for name in run.data.metrics
        }
        for run in runs
    }
