"""Two hosts for real: network namespaces of the test's own, joined by one virtual cable."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.distributed.jobs import read_until, running, torchrun

pytestmark = pytest.mark.hosts

# Reserved for documentation, and in any case known only inside the namespaces.
ADDRESSES = "192.0.2.1", "192.0.2.2"
CABLE = "cable"


def ip(*args):
    done = subprocess.run(["ip", *args], capture_output=True, text=True)
    assert done.returncode == 0, f"This test needs root and iproute2. {done.stderr}"
    return done.stdout


@pytest.fixture
def hosts():
    names = [f"fpar-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        peer = "peer", "name", CABLE, "netns", names[1]
        ip("-n", names[0], "link", "add", CABLE, "type", "veth", *peer)
        for name, address in zip(names, ADDRESSES):
            ip("-n", name, "address", "add", f"{address}/24", "dev", CABLE)
            for device in "lo", CABLE:
                ip("-n", name, "link", "set", device, "up")
        yield names


@pytest.mark.timeout(240)
def test_two_hosts_agree_with_one_device_and_both_stop_when_the_link_is_cut(hosts):
    script = Path(__file__).with_name("on_host.py")
    with contextlib.ExitStack() as stack:
        jobs = []
        for rank, host in enumerate(hosts):
            options = "--nnodes=2", f"--node-rank={rank}", script
            command = (
                "ip",
                "netns",
                "exec",
                host,
                *torchrun(*options, address=ADDRESSES[0], port=29500),
            )
            jobs.append(stack.enter_context(running(command, GLOO_SOCKET_IFNAME=CABLE)))
        for rank, job in enumerate(jobs):
            read_until(job, f"process {rank} of 2 agrees")
        (cable,) = json.loads(ip("-n", hosts[0], "-json", "-stats", "link", "show", CABLE))
        assert cable["stats64"]["tx"]["bytes"] > 2 * 4 * 1100**2  # Two steps' gradients.
        ip("-n", hosts[0], "link", "set", CABLE, "down")
        for job in jobs:
            line = read_until(job, "stopped:")
            assert "did not answer within the timeout of 5 s" in line
