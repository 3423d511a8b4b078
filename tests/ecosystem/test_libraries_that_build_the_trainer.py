"""With `restrike.install` and no other change, a library's own `fit` survives kills, and predicts the same."""

import importlib.util
import warnings

import numpy as np
import pytest
from pytorch_lightning.callbacks import ModelCheckpoint

import restrike
from support.kills import with_kills

pytestmark = pytest.mark.slow
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu", "logger": False}
SERIES = (np.sin(np.arange(120) / 3) + np.random.default_rng(0).normal(0, 0.1, 120)).astype(np.float32)


def neuralforecast():
    import pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    table = pd.DataFrame({"unique_id": np.arange(120) // 24, "ds": np.arange(120) % 24, "y": SERIES})
    sizes = {"batch_size": 2, "windows_batch_size": 8, "mlp_units": [[8, 8]] * 3, "dropout_prob_theta": 0.2}
    forecaster = NeuralForecast([NHITS(h=3, input_size=6, max_steps=14, val_check_steps=5, **sizes, **QUIET)], freq=1)
    forecaster.fit(table, val_size=3)
    return forecaster.predict()["NHITS"].tolist()


def darts():
    from darts import TimeSeries
    from darts.models import TCNModel

    model = TCNModel(12, 3, n_epochs=2, batch_size=16, dropout=0.2, random_state=1, pl_trainer_kwargs=dict(QUIET))
    return model.fit(TimeSeries.from_values(SERIES)).predict(3).values().tolist()


def pytorch_tabular():
    import pandas as pd
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import CategoryEmbeddingModelConfig

    table = pd.DataFrame({"x": SERIES, "kind": list("abc") * 40, "y": SERIES**2})
    flags = {"accelerator": "cpu", "progress_bar": "none", "checkpoints": None, "load_best": False}
    model = TabularModel(
        data_config=DataConfig(target=["y"], continuous_cols=["x"], categorical_cols=["kind"]),
        model_config=CategoryEmbeddingModelConfig(task="regression", layers="8-8", dropout=0.2),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(batch_size=14, max_epochs=2, **flags),
    )
    model.fit(table)
    return model.predict(table).values.tolist()


@pytest.mark.parametrize("library", [neuralforecast, darts, pytorch_tabular])
def test_a_killed_fit_ends_as_an_unbroken_one(library):
    if not importlib.util.find_spec(library.__name__):  # only the new processes import it
        pytest.skip(f"needs {library.__name__}")

    def predictions(folder):
        saver = ModelCheckpoint(folder, every_n_train_steps=4)
        trust = {"weights_only": False} if library is neuralforecast else {}  # its loss is a hyperparameter
        warnings.simplefilter("error", restrike.ResumeWarning)
        with restrike.install(resume_from_checkpoint="auto", callbacks=[saver], **trust):
            return library()

    unbroken, _ = with_kills(lambda: predictions("unbroken"), most=1)
    assert with_kills(lambda: predictions("killed"), after_steps=10, most=3) == (unbroken, 1)
