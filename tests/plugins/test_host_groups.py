"""The gloo groups beside a default group of another backend."""

import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from restrike import Trainer
from restrike.compat.host_groups import host_group, matching_interfaces
from restrike.plugins import DDPPlugin
from support import standin
from support.runs import BARE, Recorder, assert_resumes_from_everywhere
from support.standin import on_devices


def fit(**arguments):
    flags = {**BARE, **standin.flags(2), "strategy": DDPPlugin(**arguments)}
    trainer = Trainer(max_steps=1, limit_val_batches=0, **flags)
    trainer.fit(Recorder())
    return trainer.strategy


def connect_the_default_group():
    dist.init_process_group("deviceonly", rank=int(os.environ["LOCAL_RANK"]), world_size=2)


def test_a_group_is_made_once_on_the_interface_of_nccl_and_has_the_timeout():
    def work():
        connect_the_default_group()
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ["NCCL_SOCKET_IFNAME"], interfaces, new_group = "=absent0,lo", [], dist.new_group
        dist.new_group = lambda **kwargs: interfaces.append(os.environ["GLOO_SOCKET_IFNAME"]) or new_group(**kwargs)
        first, second = (fit(timeout=timedelta(seconds=3)) for _ in range(2))
        assert first.host_group is second.host_group is not None
        assert host_group(first, "saves") is host_group(second, "saves") is not first.host_group
        assert interfaces == ["lo"] * 3 and "GLOO_SOCKET_IFNAME" not in os.environ  # the first is the trial
        if first.is_global_zero:
            with pytest.raises(RuntimeError, match="Timed out waiting 3000ms"):
                dist.all_reduce(torch.zeros(1), group=first.host_group)
        dist.barrier()

    on_devices(2, work)


@pytest.mark.slow
def test_if_one_rank_cannot_connect_all_use_the_default_group(tmp_path):
    def work():
        connect_the_default_group()
        if dist.get_rank() == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert fit(timeout=timedelta(seconds=2)).host_group is None
        flags = {"accumulate_grad_batches": 2, "max_epochs": 1, "hooks": ["on_train_batch_end"], **standin.flags(2)}
        assert_resumes_from_everywhere(Recorder, tmp_path, **flags)
        return sum("Set GLOO_SOCKET_IFNAME" in str(one.message) for one in caught)

    assert on_devices(2, work) == [1, 0]


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        ("eth", ["eth0", "eth10"]),
        ("=eth0,eth1", ["eth0"]),
        ("ib,eth1", ["eth10", "ib0"]),
        ("^docker,eth", ["ib0", "lo"]),
        ("^=docker0,eth1,lo", ["eth0", "eth10", "ib0"]),
    ],
)
def test_the_syntax_of_nccl(setting, names):
    assert matching_interfaces(setting, ["lo", "docker0", "eth0", "eth10", "ib0"]) == names
