"""Runs a script that starts Ray. Ray probes cloud metadata addresses, so it gets a network with only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

# The processes get a namespace too, so that all of Ray's end with the script.
_NAMESPACES = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@cache
def _prefix():
    for as_root in ([], ["--user", "--map-root-user"]) if shutil.which("unshare") else ():
        prefix = ["unshare", *as_root, *_NAMESPACES, *_WITH_LOOPBACK]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def run_isolated(*arguments, **variables):
    """Runs Python with these arguments, which must succeed."""
    if _prefix() is None:
        pytest.skip("Ray runs only in a network namespace, and `unshare` and `ip` cannot make one here")
    with tempfile.TemporaryDirectory() as home:  # a short path, since Ray's sockets are in it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # with it, Ray does not look for a cloud
        environment = {
            **os.environ,
            "HOME": home,
            "TMPDIR": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address 127.0.0.1
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 3}',
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # each report waits for a check
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",  # on a busy machine, importing torch takes long
            "RAY_worker_niceness": "0",  # or the other tests leave its workers no time
            "RAY_prestart_worker_first_driver": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            **variables,
        }
        command = [*_prefix(), sys.executable, *map(str, arguments)]
        with open("ray.log", "w+") as log:  # in the test's folder, where it stays after a timeout too
            done = subprocess.run(command, env=environment, stdout=log, stderr=log)
            log.seek(0)
            assert done.returncode == 0, log.read()[-20_000:]
