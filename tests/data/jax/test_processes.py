"""Two JAX processes on loopback, with two devices each. Run as a script, this file is one of them."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from restrike.data import Pipeline

jax = pytest.importorskip("jax")
SIZE, BATCH = 21, 8


class Noting:
    def __init__(self):
        self.loaded = set()

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loaded.add(index)
        return {"x": np.float32([index, -index])}


def one_process(port, process_id):
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from restrike.data.jax import data_iterator

    jax.config.update("jax_cpu_collectives_implementation", None)  # none is needed, and gloo would leave loopback
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process_id, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

    def split(devices, *spec):
        return NamedSharding(Mesh(np.array(devices), ("batch",)), PartitionSpec(*spec))

    def start(reader, checkpoints=None, **layout):
        make = data_iterator(lambda: Pipeline(reader, shuffle=True), **layout)
        return make(batch_size=BATCH, num_threads=0, checkpoints=checkpoints)

    def own(batch):
        """{place in the global batch: [index, x]} for the rows on this process's devices."""
        assert batch["x"].shape == (BATCH, 2)
        return {
            row: [index, x]
            for indices, values in zip(batch["index"].addressable_shards, batch["x"].addressable_shards, strict=True)
            for row, index, x in zip(
                range(BATCH)[values.index[0]], indices.data.tolist(), values.data.tolist(), strict=True
            )
        }

    report, devices = {}, jax.devices()
    layouts = {
        "in order": {"sharding": split(devices, "batch")},
        "interleaved": {"sharding": split(devices[::2] + devices[1::2], "batch")},
        "replicated": {"sharding": split(devices)},
    }
    for name, layout in layouts.items():
        iterator = start(reader := Noting(), **layout)
        first, saved = own(next(iterator)), iterator.checkpoints()
        report[name] = {"batches": [first, *map(own, iterator)], "loaded": sorted(reader.loaded), "saved": saved}
        report[name]["resumed"] = list(map(own, start(Noting(), saved, **layout)))
    report["pmap"] = [batch["index"].tolist() for batch in start(Noting(), devices=jax.local_devices())]
    with pytest.raises(ValueError, match="same in all fields"):
        start(Noting(), sharding={"x": split(devices, "batch"), "index": split(devices)})
    reader.max_boxes = None
    with pytest.raises(ValueError, match="Pass max_boxes"):
        start(reader, **layouts["in order"])
    with open(f"{process_id}.json", "w") as file:
        json.dump(report, file)


@pytest.mark.slow
def test_two_processes_read_disjoint_rows_that_cover_the_epoch(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    children = [subprocess.Popen([sys.executable, __file__, str(port), str(n)], env=environment) for n in range(2)]
    try:
        assert [child.wait(200) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    first, second = (json.loads((tmp_path / f"{number}.json").read_text()) for number in range(2))
    steps = [sorted(batch["index"]) for batch in Pipeline(Noting(), batch_size=BATCH, shuffle=True).iterator("numpy")]
    for name in ("in order", "interleaved", "replicated"):
        copies = 2 if name == "replicated" else 1
        assert sorted(first[name]["loaded"] + second[name]["loaded"]) == sorted([*range(SIZE)] * copies)
        assert first[name]["saved"] == second[name]["saved"]
        assert all(report[name]["batches"][1:] == report[name]["resumed"] for report in (first, second))
        for ours, theirs, step in zip(first[name]["batches"], second[name]["batches"], steps, strict=True):
            rows = {**ours, **theirs}.values()
            assert len(rows) == BATCH
            assert sorted(row for row in rows if row[0] != -1) == [[index, [index, -index]] for index in step]
    indices = np.array([first["pmap"], second["pmap"]])
    assert indices.shape == (2, 3, 2, 2) and sorted(indices[indices >= 0]) == list(range(SIZE))


if __name__ == "__main__":
    one_process(*map(int, sys.argv[1:]))
