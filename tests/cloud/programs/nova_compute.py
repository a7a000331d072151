"""nova-compute on a fake hypervisor that records the ARQs it is given, and fails when told to.

Files in the working folder: guests.jsonl gains a line for each spawn or reboot, and a file named
fail-claim or fail-spawn makes the next such step fail, on whichever host gets there first.
"""

import nova.cmd.compute  # isort: skip  # first, as it chooses Nova's threading backend

import contextlib
import json
import sys
from pathlib import Path

from nova import exception
from nova.compute.resource_tracker import ResourceTracker
from nova.virt import fake


def fail_if_told(step, error):
    with contextlib.suppress(FileNotFoundError):
        Path(f"fail-{step}").unlink()
        raise error(reason=f"told to fail the {step}")


def record(action, instance, arqs):
    line = {"action": action, "server": instance.uuid, "host": fake.CONF.host, "arqs": arqs or []}
    with open("guests.jsonl", "a") as file:
        file.write(json.dumps(line) + "\n")


class Driver(fake.FakeDriverWithoutFakeNodes):  # its node keeps its UUID, so the compute can restart
    def spawn(self, context, instance, *args, accel_info=None, **kwargs):
        fail_if_told("spawn", exception.InstancePowerOnFailure)
        record("spawn", instance, accel_info)
        super().spawn(context, instance, *args, accel_info=accel_info, **kwargs)

    def reboot(self, context, instance, *args, accel_info=None, **kwargs):
        record("reboot", instance, accel_info)
        super().reboot(context, instance, *args, accel_info=accel_info, **kwargs)


def claim(*args, real=ResourceTracker.instance_claim, **kwargs):
    fail_if_told("claim", exception.ComputeResourcesUnavailable)
    return real(*args, **kwargs)


if __name__ == "__main__":
    ResourceTracker.instance_claim = claim
    sys.modules["nova.virt.recording"] = sys.modules[__name__]  # Nova loads drivers only from nova.virt
    nova.cmd.compute.main()
