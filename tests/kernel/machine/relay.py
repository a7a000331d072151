"""Runs in the guest, and does what the tests ask over its serial line: one JSON request, one JSON answer."""

import fcntl
import json
import os
import struct
import subprocess
import sys
import traceback
from http.client import HTTPConnection

VFIO_SET_IOMMU, VFIO_GROUP_SET_CONTAINER, VFIO_GROUP_GET_DEVICE_FD = 0x3B66, 0x3B68, 0x3B6A
VFIO_TYPE1V2_IOMMU = 3
opened = {}


def shell(command):
    done = subprocess.run(
        ["bash", "-ec", command], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )
    return done.returncode, done.stdout, done.stderr


def http(port, method, path, body, headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError as error:
        return 0, str(error)
    finally:
        connection.close()


def open_device(path):
    """As QEMU does."""
    container = os.open("/dev/vfio/vfio", os.O_RDWR)
    group = os.open("/dev/vfio/" + os.path.basename(os.readlink(f"{path}/iommu_group")), os.O_RDWR)
    fcntl.ioctl(group, VFIO_GROUP_SET_CONTAINER, struct.pack("i", container))
    fcntl.ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1V2_IOMMU)
    device = fcntl.ioctl(group, VFIO_GROUP_GET_DEVICE_FD, bytearray(os.path.basename(path).encode() + b"\0"))
    opened[path] = device, group, container


def close_device(path):
    for descriptor in opened.pop(path):
        os.close(descriptor)


print("ready", flush=True)
while request := json.loads(sys.stdin.readline()):
    try:
        answer = {"result": globals()[request[0]](*request[1:])}
    except Exception:
        answer = {"error": traceback.format_exc()}
    print(json.dumps(answer), flush=True)
