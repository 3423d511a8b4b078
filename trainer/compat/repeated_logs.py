"""W&B and MLflow cannot take a value back. So a resumed run leaves out those that they have from before the stop."""

import json
import math
import struct
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from restrike.compat.lightning import pl

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, Run, RunTag

MAX_WANDB_ROWS = 100_000  # only the latest rows can be repeated
_STEP = "trainer/global_step"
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
    """Stands in for the logger's `log_metrics`."""

    def __init__(self, logger: pl.loggers.WandbLogger) -> None:
        self._logger = logger

    def __call__(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        logger = self._logger
        prefix = logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR
        known = {key for key, value in metrics.items() if (step, prefix + key, _text(value)) in self._earlier}
        if not known or len(known) < len(metrics):
            new = {key: value for key, value in metrics.items() if key not in known or key == "epoch"}  # an x-axis
            type(logger).log_metrics(logger, new, step)

    @cached_property
    def _earlier(self) -> set[tuple[int, str, str]]:
        """What the run's earlier starts left in their local files; online, only what has also reached the server."""
        from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

        run = self._logger.experiment
        if not run.offline and not run.resumed:
            return set()
        uploaded = math.inf if run.offline else run.summary.get(_STEP, 0)
        own = Path(run.settings.sync_file)
        files = sorted(path for start in own.parents[1].glob("*run-*_*") if (path := start / own.name).exists())
        records = (Record.FromString(data) for path in files if path != own for data in _records(path))
        values = set()
        for history in deque((one.history for one in records if one.HasField("history")), MAX_WANDB_ROWS):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            if row.get(_STEP, math.inf) < uploaded:
                values |= {(row[_STEP], key, text) for key, value in row.items() if (text := _text(value))}
        return values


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
    is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    return repr(float(value)) if is_scalar else ""  # type: ignore[arg-type]
