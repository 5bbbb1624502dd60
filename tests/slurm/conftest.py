import itertools
import os
import sys

import pytest
import yaml

from pppo_megatron import cli


@pytest.fixture(scope="session", autouse=True)
def nemo_run_home(tmp_path_factory):
    """NeMo-Run reads this when it is imported, and lists its jobs there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEMORUN_HOME", str(tmp_path_factory.mktemp("nemo")))
        # A job inherits the shell's variables, and each node has an address of its own, which its servers are given.
        patch.delenv("SGLANG_HOST_IP", raising=False)
        # Tests that train in this process confine it to loopback, on which the nodes could not meet.
        patch.delenv("GLOO_SOCKET_IFNAME", raising=False)
        patch.delenv("NCCL_SOCKET_IFNAME", raising=False)
        yield


@pytest.fixture
def site(tmp_path):
    """Writes a cluster file. All of a test's files share one job folder."""
    numbers = itertools.count()

    def write(**values):
        path = tmp_path / f"cluster-{next(numbers)}.yaml"
        defaults = {"job_dir": str(tmp_path / "jobs"), "gpus_per_node": 1, "time_limit": "00:30:00"}
        path.write_text(yaml.safe_dump(defaults | values))
        return f"--cluster={path}"

    return write


@pytest.fixture
def pppo(capfd, monkeypatch):
    """Runs the command in this process, and gives its exit status, output and errors."""

    def call(*words):
        with open(os.devnull) as nothing:
            monkeypatch.setattr(sys, "stdin", nothing)
            try:
                status = cli.main(list(map(str, words)))
            except SystemExit as exit:
                status = exit.code
        return status, *capfd.readouterr()

    return call
