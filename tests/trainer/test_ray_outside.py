"""What `restrike.ray` says outside a worker of Ray Train. The tests that start Ray are in tests/ecosystem."""

import pytest
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from restrike import Trainer
from restrike.ray import RayCheckpoint, RayDDPPlugin


def test_it_says_where_its_classes_work():
    with pytest.raises(MisconfigurationException, match="RayDDPPlugin works only in a worker of Ray Train"):
        RayDDPPlugin()
    with pytest.raises(MisconfigurationException, match="RayCheckpoint works only in a worker of Ray Train"):
        Trainer(max_steps=1, accelerator="cpu", logger=False, callbacks=[RayCheckpoint()]).fit(BoringModel())


@pytest.mark.parametrize("name, value", [("every_n_train_steps", 0), ("train_time_interval", 60)])
def test_a_bad_interval_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        RayCheckpoint(**{name: value})
