"""Two hosts, made of network namespaces with a cable between them."""

import contextlib
import json
import os
import subprocess
import time

import pytest

NETWORKS = {"IPv4": "10.77.0.{}/24", "IPv6": "fd77::{}/64"}


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True).stdout


def bytes_sent(name):
    return json.loads(ip(f"-n {name} -json -stats link show cable"))[0]["stats64"]["tx"]["bytes"]


@contextlib.contextmanager
def two_hosts(network, settled=True):
    """The names of two namespaces, and the first one's address.

    The kernel reports the cable's carrier up to a second late, and until then UCX does not see it.
    """
    names = [f"symwin-{os.getpid()}-{number}" for number in (1, 2)]
    try:
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
            for number, name in enumerate(names, 1):
                flags = "nodad" * (":" in network)
                ip(f"-n {name} address add {network.format(number)} dev cable {flags}")
                ip(f"-n {name} link set cable up")
                ip(f"-n {name} link set lo up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        while settled and not all(b"state UP" in ip(f"-n {n} link show cable") for n in names):
            time.sleep(0.02)
        yield names, network.format(1).split("/")[0]
    finally:
        for name in names:
            subprocess.run(f"ip netns delete {name}", shell=True, capture_output=True)
