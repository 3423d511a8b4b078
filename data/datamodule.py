"""A Lightning data module made of pipelines."""

from collections.abc import Mapping, Sequence

from restrike.compat.lightning import pl
from restrike.data.dali import DALIPipeline
from restrike.data.pipeline import Pipeline

_Recipe = Pipeline | DALIPipeline
Pipelines = _Recipe | Sequence[_Recipe] | Mapping[str, _Recipe]


class PipelineDataModule(pl.LightningDataModule):
    """Feeds a trainer from pipelines. Each stage takes one `Pipeline` or `DALIPipeline`, or a list or dict of them.

    Pass them in, or subclass and override `train_pipeline` and its siblings, which run after `setup`:

        class Photos(PipelineDataModule):
            def train_pipeline(self):
                return Pipeline(readers.file("photos"), [ops.Decode(), ops.Resize((64, 64))], batch_size=32)

    The trainer shards the pipelines and saves their positions.

    Args:
        train: The data for training.
        val: The data for validation. Without it, `fit` skips validation.
        test: The data for `Trainer.test`.
        predict: The data for `Trainer.predict`.
    """

    def __init__(
        self,
        train: Pipelines | None = None,
        val: Pipelines | None = None,
        test: Pipelines | None = None,
        predict: Pipelines | None = None,
    ) -> None:
        super().__init__()
        self._pipelines = {"train": train, "val": val, "test": test, "predict": predict}
        for stage, pipelines in self._pipelines.items():
            if pipelines is not None:
                _iterators(pipelines, stage)  # Iterators cost nothing, and a mistake shows where it was made.

    def train_pipeline(self) -> Pipelines | None:
        return self._pipelines["train"]

    def val_pipeline(self) -> Pipelines | None:
        return self._pipelines["val"]

    def test_pipeline(self) -> Pipelines | None:
        return self._pipelines["test"]

    def predict_pipeline(self) -> Pipelines | None:
        return self._pipelines["predict"]

    def train_dataloader(self) -> object:
        return _iterators(self.train_pipeline(), "train")

    def val_dataloader(self) -> object:
        pipelines = self.val_pipeline()
        return [] if pipelines is None else _iterators(pipelines, "val")

    def test_dataloader(self) -> object:
        return _iterators(self.test_pipeline(), "test")

    def predict_dataloader(self) -> object:
        return _iterators(self.predict_pipeline(), "predict")


def _iterators(pipelines: object, stage: str) -> object:
    if hasattr(pipelines, "iterator") and hasattr(pipelines, "replace"):
        return pipelines.iterator()
    if isinstance(pipelines, Mapping):
        return {name: _iterators(pipeline, stage) for name, pipeline in pipelines.items()}
    if isinstance(pipelines, list | tuple):
        iterators = [_iterators(pipeline, stage) for pipeline in pipelines]
        return tuple(iterators) if isinstance(pipelines, tuple) else iterators
    if pipelines is None:
        raise ValueError(
            f"This data module has no {stage} pipeline. Pass PipelineDataModule({stage}=...), "
            f"or override {stage}_pipeline() to return one."
        )
    raise TypeError(
        f"The {stage} pipeline is a {type(pipelines).__name__}. Give a Pipeline, or a list or dict of them. "
        f"For any other kind of loader, override {stage}_dataloader()."
    )
