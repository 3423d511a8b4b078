"""W&B and MLflow cannot take a value back. So a resumed run leaves out those that they have from before the stop."""

import json
import math
import struct
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from restrike.compat.lightning import pl

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, Run, RunTag

MAX_WANDB_ROWS = 100_000  # only the latest rows can be repeated
_STEP = "trainer/global_step"
_JOURNAL = "restrike-rows.jsonl"
_BLOCK, _HEADER = 32768, struct.Struct("<IHB")  # a .wandb file is a LevelDB log: checksum, length, kind of fragment
_WHOLE, _FIRST, _LAST = 1, 2, 4


class MlflowBatches:
    """Stands in for the client's `log_batch`."""

    def __init__(self, client: "MlflowClient", run: "Run") -> None:
        self._client, self._id = client, run.info.run_id
        self._params: dict[str, str] = run.data.params
        self._keys = set(run.data.metrics)
        self._earlier: dict[str, set[tuple[int, str]]] = {}

    def __call__(
        self,
        run_id: str,
        metrics: Sequence["Metric"] = (),
        params: Sequence["Param"] = (),
        tags: Sequence["RunTag"] = (),
        *args: object,
        **kwargs: object,
    ) -> object:
        from mlflow.entities import RunTag

        if run_id == self._id:
            metrics = [metric for metric in metrics if not self._has(metric)]
            # MLflow refuses a second value for a parameter, which would end a requeued job over a timestamp.
            changed = [param for param in params if self._params.get(param.key, param.value) != param.value]
            tags = [*tags, *(RunTag(f"resumed_with.{param.key}"[:250], param.value) for param in changed)]
            params = [param for param in params if param.key not in self._params]
        return type(self._client).log_batch(self._client, run_id, metrics, params, tags, *args, **kwargs)  # type: ignore[arg-type]

    def _has(self, metric: "Metric") -> bool:
        if metric.key not in self._earlier:
            history = self._client.get_metric_history(self._id, metric.key) if metric.key in self._keys else []
            self._earlier[metric.key] = {(one.step, _text(one.value)) for one in history if one.step >= metric.step}
        return (metric.step, _text(metric.value)) in self._earlier[metric.key]


class WandbRows:
    """Stands in for the logger's `log_metrics`.

    Offline, a kill loses the rows that W&B has buffered. So the numbers also go to a journal in the start's folder.
    """

    def __init__(self, logger: pl.loggers.WandbLogger) -> None:
        self._logger = logger
        self._earlier: set[tuple[object, str, str]] = set()
        run = logger.experiment
        is_stock = type(logger).log_metrics is pl.loggers.WandbLogger.log_metrics  # a subclass may rename keys
        keeps_journal = is_stock and not logger._wandb_init.get("sync_tensorboard") and not run.disabled and run.offline
        self._journal = Path(run.settings.sync_file).with_name(_JOURNAL) if keeps_journal else None

    def __call__(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        logger = self._logger
        prefix = logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR
        if (new := self._without_repeats(metrics, step, prefix)) or not metrics:
            self._note({prefix + key: value for key, value in new.items()}, step)
            type(logger).log_metrics(logger, new, step)

    def recall(self) -> None:
        """Read what the run's earlier starts left in their local files, and send what only their journals have."""
        from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

        run = self._logger.experiment
        if run.disabled or not (run.offline or run.resumed):
            return
        uploaded = math.inf if run.offline else run.summary.get(_STEP, 0)  # online, only what reached the server counts
        own = Path(run.settings.sync_file)
        starts = sorted(own.parents[1].glob("*run-*_*"))
        files = [path for start in starts if (path := start / own.name).exists() and path != own]
        records = (Record.FromString(data) for path in files for data in _records(path))
        for history in deque((one.history for one in records if one.HasField("history")), MAX_WANDB_ROWS):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            if row.get(_STEP, math.inf) < uploaded:
                self._know(row, row[_STEP])
        if self._journal is None:
            return
        for step, row in _journal_rows(self._journal):  # of an earlier `fit` in this process
            self._know(row, step)
        for journal in (path.with_name(_JOURNAL) for path in files):
            for step, row in _journal_rows(journal):
                if lost := self._without_repeats(row, step):
                    self._note(lost, step)
                    self._know(lost, step)
                    run.log({**lost, _STEP: step})
            journal.unlink(missing_ok=True)

    def _without_repeats(self, row: Mapping[str, float], step: int | None, prefix: str = "") -> dict[str, float]:
        known = {key for key in row if self._earlier and (step, prefix + key, _text(row[key])) in self._earlier}
        if len(known) == len(row):
            return {}
        return {key: value for key, value in row.items() if key not in known or key == "epoch"}  # an x-axis

    def _know(self, row: Mapping[str, float], step: int) -> None:
        self._earlier |= {(step, key, text) for key, value in row.items() if (text := _text(value))}

    def _note(self, row: Mapping[str, float], step: int | None) -> None:
        if self._journal and step is not None:
            numbers = {key: one if isinstance(one, int) else float(one) for key, one in row.items() if _text(one)}
            with suppress(FileNotFoundError), self._journal.open("a") as file:  # the folder may have been cleaned up
                file.write(json.dumps([step, numbers], default=int) + "\n")


def _journal_rows(path: Path) -> list[tuple[int, dict[str, float]]]:
    """The latest whole ones. W&B buffers far fewer."""
    with suppress(FileNotFoundError), path.open() as file:
        return [json.loads(line) for line in deque(file, MAX_WANDB_ROWS // 10) if line.endswith("\n")]
    return []


def _records(path: Path) -> Iterator[bytes]:
    """Up to the first that a kill has cut short."""
    with path.open("rb") as file:
        offset, record = 7, b""  # after the file's own header
        while block := file.read(_BLOCK):
            while offset + _HEADER.size <= len(block):
                _, size, kind = _HEADER.unpack_from(block, offset)
                offset += _HEADER.size + size
                if offset > len(block):
                    return
                record = (b"" if kind in (_WHOLE, _FIRST) else record) + block[offset - size : offset]
                if kind in (_WHOLE, _LAST):
                    yield record
            offset = 0


def _text(value: object) -> str:
    """Equal for equal numbers, NaN too. Empty for what is no number."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    return repr(float(value)) if isinstance(value, int | float) else ""
