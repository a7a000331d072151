"""Reports to Cyborg's conductor as its agent would. It runs in the cloud's environment, where Cyborg is.

Each line of input is a JSON list: a host, then the number of vGPUs of each of its cards.
Each line of output is the milliseconds that the report took.
"""

import json
import os
import sys
import time

import cyborg.cmd  # noqa: F401  selects the threading backend
from cyborg import context
from cyborg.common import service
from cyborg.conductor.rpcapi import ConductorAPI
from cyborg.objects.driver_objects.driver_attach_handle import DriverAttachHandle
from cyborg.objects.driver_objects.driver_attribute import DriverAttribute
from cyborg.objects.driver_objects.driver_controlpath_id import DriverControlPathID
from cyborg.objects.driver_objects.driver_deployable import DriverDeployable
from cyborg.objects.driver_objects.driver_device import DriverDevice

FACTS = {"rc": "VGPU", "trait0": "OWNER_CYBORG", "trait1": "CUSTOM_NVIDIA_1EB8_T4_1Q"}


def card(host, bus, vgpus):
    address = {"domain": "0000", "bus": f"{bus:02x}", "device": "00", "function": "0"}
    handles = (address | {"asked_type": "nvidia-230", "vgpu_mark": f"nvidia-230_{n}"} for n in range(vgpus))
    deployable = DriverDeployable(
        name=f"{host}_0000:{bus:02x}:00.0",
        driver_name="NVIDIA",
        num_accelerators=vgpus,
        attach_handle_list=[
            DriverAttachHandle(attach_type="MDEV", in_use=False, attach_info=json.dumps(h)) for h in handles
        ],
        attribute_list=[DriverAttribute(key=key, value=value) for key, value in FACTS.items()],
    )
    return DriverDevice(
        vendor="10de",
        model="T4",
        type="GPU",
        std_board_info='{"product_id": "1eb8"}',
        vendor_board_info="{}",
        stub=False,
        controlpath_id=DriverControlPathID(cpid_type="PCI", cpid_info=json.dumps(address)),
        deployable_list=[deployable],
    )


service.prepare_service(["agent", "--config-file", sys.argv[1], "--log-file", os.devnull])
conductor, admin = ConductorAPI(), context.get_admin_context()
for line in sys.stdin:
    name, *counts = json.loads(line)
    devices = [card(name, bus, vgpus) for bus, vgpus in enumerate(counts, 1)]
    began = time.perf_counter()
    conductor.report_data(admin, name, devices)
    print(1000 * (time.perf_counter() - began), flush=True)
