"""Runs a function in several real processes that are set up as the ranks of one job."""

import multiprocessing
import os
import socket
import sys
import traceback
import warnings

import cloudpickle
import pytest

# A server that has imported everything once forks each rank, which saves seconds per rank.
context = multiprocessing.get_context("forkserver")
# Lightning imports the three cloud file systems, where installed, when it first looks at a folder.
context.set_forkserver_preload(["torch._dynamo", "restrike.trainer", "pytest", "adlfs", "gcsfs", "s3fs"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ddp(count):
    return {"devices": count, "strategy": "ddp"} if count > 1 else {}


def on_ranks(count, work):
    """What `work()` returns on each rank."""
    cloudpickle.register_pickle_by_value(sys.modules[work.__module__])
    port, pipes = free_port(), [context.Pipe(duplex=False) for _ in range(count)]
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    ranks = [
        context.Process(target=_rank, args=(rank, count, port, test, cloudpickle.dumps(work), pipes[rank][1]))
        for rank in range(count)
    ]
    try:
        for process, (_, sender) in zip(ranks, pipes, strict=True):
            process.start()
            sender.close()
        outcomes = [cloudpickle.loads(receiver.recv_bytes()) for receiver, _ in pipes]
    finally:
        for process in ranks:
            process.kill()
            process.join()
    if outcomes[0][1] == "skipped":
        pytest.skip(outcomes[0][0])
    errors = [f"rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]
    assert not errors, "\n".join(errors)
    return [result for result, _ in outcomes]


def _rank(rank, count, port, test, work, sender):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(count), PYTEST_CURRENT_TEST=test)
    multiprocessing.set_start_method("fork", force=True)  # as in a script; a forkserver would import torch again
    warnings.simplefilter("ignore")
    try:
        outcome = cloudpickle.loads(work)(), None
    except pytest.skip.Exception as skipped:
        outcome = skipped.msg, "skipped"
    except BaseException:
        sender.send_bytes(cloudpickle.dumps((None, traceback.format_exc())))
        os._exit(1)  # which frees the ranks that wait for this one
    sender.send_bytes(cloudpickle.dumps(outcome))
