"""What the plugins assume of private or undocumented names of Lightning and torch, where a change would be silent."""

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import MeanMetric

from restrike.compat.plugins import (
    ModuleWithExtraTensors,
    disable_tensor_subclasses,
    ignore_moves,
    module_results,
    tensor_versions,
)
from restrike.plugins import DDPPlugin, SingleDevicePlugin


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def wrapped(module, kind=DDPPlugin):
    plugin = kind(parallel_devices=[torch.device("cpu")], cluster_environment=LightningEnvironment())
    plugin.connect(module)
    plugin.configure_ddp()
    return plugin


def test_lightning_wraps_the_module_through_our_override(one_rank):
    seen = []

    class Watching(DDPPlugin):
        def on_model_wrapped(self, wrapper):
            seen.append(wrapper)

    assert [wrapped(BoringModel(), Watching).model] == seen


def test_the_buffers_that_we_sync_are_those_that_ddp_does(one_rank):
    module = BoringModel()
    module.register_buffer("shared", torch.zeros(1))
    module.register_buffer("own", torch.ones(1))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["own"])
    plugin = wrapped(module)
    assert list(plugin.synced_buffers()) == list(plugin.model.named_module_buffers) == ["shared"]


def test_the_saved_flag_decides_whether_ddp_broadcasts_buffers(one_rank):
    module = BoringModel()
    module.register_buffer("shared", torch.zeros(1))
    plugin = wrapped(module)
    assert plugin.state_dict()["broadcast_is_due"] and plugin.model.will_sync_module_buffers()
    with plugin.model.no_sync():
        plugin.model(torch.zeros(1, 32))
    state, resumed = plugin.state_dict(), wrapped(module)
    resumed.load_state_dict(state)
    assert not state["broadcast_is_due"] and not resumed.model.will_sync_module_buffers()


def test_placing_a_plugin_changes_its_root_device():
    plugin = SingleDevicePlugin()
    plugin.place_on(torch.device("meta"))
    assert plugin.root_device == torch.device("meta")


def test_a_change_in_place_raises_the_version_and_a_read_does_not():
    weight = nn.Parameter(torch.zeros(2))
    before = tensor_versions([weight])
    weight.sum().backward()
    assert tensor_versions([weight]) == before
    with torch.no_grad():
        weight.add_(1)
    assert tensor_versions([weight]) > before


def test_a_tensor_subclass_does_not_spread_while_subclasses_are_disabled():
    buffer = torch.zeros(2).as_subclass(type("Synced", (torch.Tensor,), {}))
    assert type(buffer.detach()) is type(buffer)
    with disable_tensor_subclasses():
        assert type(buffer.detach()) is torch.Tensor


def test_a_metric_that_ignores_moves_stays_when_its_parent_moves():
    parent = nn.ModuleDict({"stays": MeanMetric(), "moves": MeanMetric()})
    ignore_moves(parent["stays"])
    parent.to("meta")
    assert [metric.mean_value.device.type for metric in parent.values()] == ["cpu", "meta"]


class WithExtra(ModuleWithExtraTensors):
    extra = torch.zeros(1)

    def restrike_save_tensors(self, prefix):
        return {f"{prefix}extra": self.extra}

    def restrike_load_tensors(self, state, prefix, errors):
        self.extra = state.get(f"{prefix}extra", self.extra)
        if self.extra.shape != (1,):
            errors.append("extra has another shape")
        return [f"{prefix}extra"]


def test_torch_saves_and_loads_extra_tensors_of_a_child():
    parent = nn.ModuleDict({"child": WithExtra()})
    assert list(parent.state_dict()) == ["child.extra"]
    parent.load_state_dict({"child.extra": torch.ones(1)})
    assert parent["child"].extra == 1
    keys = parent.load_state_dict({"child.other": torch.ones(1)}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["child.extra"], ["child.other"])
    with pytest.raises(RuntimeError, match="extra has another shape"):
        parent.load_state_dict({"child.extra": torch.ones(2)}, strict=False)


def test_a_module_without_a_trainer_has_no_results():
    assert module_results(WithExtra()) is None
