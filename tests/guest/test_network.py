"""The machine reaches the cloud's ports and nothing else."""

import socket

import pytest

# In QEMU's user network: the address that stands for the host's loopback, and the one that has the forwards.
GATEWAY, FORWARDS = "10.0.2.2", "10.0.2.100"


def connects(host, address, port):
    return host.machine.succeeds(f"socat -u /dev/null TCP:{address}:{port},connect-timeout=10")


@pytest.mark.parametrize("address", ["127.0.0.1", FORWARDS])
def test_a_port_of_the_cloud_is_reached(cloud, host, address):
    assert connects(host, address, cloud.site.port("placement"))


@pytest.mark.parametrize("address", ["127.0.0.1", FORWARDS, GATEWAY])
def test_another_port_of_the_hosts_loopback_is_not(host, address):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert not connects(host, address, listener.getsockname()[1])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
