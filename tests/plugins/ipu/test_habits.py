"""What ordinary Lightning modules and loaders do, which host batches or tracing could silently get wrong."""

import warnings
from collections import UserDict
from functools import partial

import pytest
import torch
from ipu_runs import Classifier, assert_close, ipu_trainer, rows, stock_trainer
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader, IterableDataset, default_collate

from restrike.plugins import IPUPlugin, SingleDevicePlugin
from support import loaders


def having(**members):
    return type("Changed", (Classifier,), members)


def test_the_plugin_has_no_public_name_of_its_own():
    assert {name for name in {*dir(IPUPlugin())} - {*dir(SingleDevicePlugin())} if name[0] != "_"} == set()


def test_an_optimizer_that_evaluates_several_times_gets_fresh_gradients():
    make = partial(Classifier, partial(torch.optim.LBFGS, lr=0.1, max_iter=3))
    ipu_trainer("host", 2, 1, 1).fit(ours := make(), rows(8))
    stock_trainer().fit(theirs := make(), rows(8))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_list_of_predictions_keeps_its_order(executor):
    model = having(predict_step=lambda self, batch: [{"index": one} for one in batch["index"]])()
    predictions = ipu_trainer(executor).predict(model, rows(11))
    assert [int(one["index"]) for batch in predictions for one in batch] == list(range(11))


def test_predictions_of_changing_width_are_listed():
    model = having(predict_step=lambda self, batch: torch.ones(2, 1 + int(batch["index"][0])))()
    assert [one.shape[1] for one in ipu_trainer().predict(model, rows(8))[0]] == [1, 3, 5, 7]


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_batches_whose_first_dimension_is_not_the_rows_are_named(stage):
    model = having(
        training_step=lambda self, batch: self.net(torch.ones(4)).sum(),
        on_train_batch_end=lambda *args: None,
        test_step=lambda self, batch: None,
    )()
    with pytest.raises(TypeError, match="list with a member for each of its 8 samples"):
        getattr(ipu_trainer(), stage)(model, rows(8, collate_fn=lambda samples: [torch.ones(12, 5) for _ in samples]))
    with pytest.warns(UserWarning, match="batch_first=True"):
        getattr(ipu_trainer(), stage)(model, rows(8, collate_fn=lambda samples: torch.ones(12, len(samples))))


def test_a_short_pair_is_not_taken_for_a_list_of_two_samples():
    pairs = DataLoader([(index, index) for index in range(3)])
    predictions = ipu_trainer("host", 2, 1, 1).predict(having(predict_step=lambda self, batch: batch[0])(), pairs)
    assert torch.cat(predictions).tolist() == [0, 1, 2]


def test_a_batch_may_be_any_mapping(executor):
    loader = rows(19, collate_fn=lambda samples: UserDict(default_collate(samples)))
    predictions = ipu_trainer(executor).predict(Classifier(), loader)
    assert torch.cat([one["index"] for one in predictions]).tolist() == list(range(19))


def test_a_batch_of_another_form_is_refused_by_a_compiled_step(poptorch):
    loader = rows(16, collate_fn=lambda samples: {**default_collate(samples), str(samples[0]["index"]): None})
    with pytest.raises(TypeError, match="changed their keys"):
        ipu_trainer("poptorch").predict(Classifier(), loader)


def test_a_stream_shorter_than_a_host_batch_is_an_error():
    class Short(IterableDataset):
        def __iter__(self):
            return map(loaders.sample, range(7))

    with pytest.raises(MisconfigurationException, match=r"Nothing was trained.*batch size 2 x .* = 8 samples"):
        ipu_trainer().fit(Classifier(), DataLoader(Short(), 2))


def test_outputs_kept_in_a_list_reach_the_end_of_the_epoch(executor):
    class Keeping(Classifier):
        def validation_step(self, batch):
            self.kept.append({"index": batch["index"]})

        def on_validation_epoch_start(self):
            self.kept = []

        def on_validation_epoch_end(self):
            self.trace.append(torch.cat([one["index"] for one in self.kept]).tolist())

    ipu_trainer(executor, num_sanity_val_steps=1).fit(model := Keeping(), rows(8), rows(19))
    assert (model.trace[0], model.trace[-1]) == (list(range(8)), list(range(19)))


def test_weights_edited_in_a_hook_reach_the_ipus(poptorch):
    @torch.no_grad()
    def clamp(trainer, module, *_):
        module.net[0].weight.clamp_(-0.1, 0.1)

    models = {"host": Classifier(), "poptorch": Classifier()}
    for executor, model in models.items():
        ipu_trainer(executor, callbacks=[LambdaCallback(on_train_batch_end=clamp)]).fit(model, rows(24))
    assert_close(*(model.state_dict() for model in models.values()))


@pytest.mark.parametrize(
    ("switch", "name"), [("requires_grad_", "net.0.weight.requires_grad"), ("train", "net.0.training")]
)
def test_freezing_after_compiling_is_refused(switch, name, poptorch):
    make = having(on_train_epoch_start=lambda self: getattr(self.net[0], switch)(self.current_epoch == 0))
    with pytest.raises(MisconfigurationException, match=f"`{name}` became False"):
        ipu_trainer("poptorch", max_epochs=2).fit(make(), rows(8))


def test_noise_that_would_be_compiled_in_is_named(poptorch):
    frozen = having(predict_step=lambda self, batch: batch["x"] + torch.randn((), device=self.device))
    with pytest.warns(UserWarning, match="draws random numbers on the host"):
        ipu_trainer("poptorch").predict(frozen(), rows(8))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*draws random")
        (noise,) = ipu_trainer("poptorch").predict(having(predict_step=lambda self, batch: torch.randn(2))(), rows(8))
    assert len(noise.unique()) == 8
