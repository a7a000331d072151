"""Scanning a tree with rules that are written as in devices.yaml."""

from accelsvc.agent import devicefile
from accelsvc.agent.scanning import Scanner
from accelsvc.drivers.base import Host
from accelsvc.manage.scan import room
from accelsvc.model.inventory import Health


def text(*rules):
    return "version: 1\ndevices: [\n" + "".join(f"  {{{rule}}},\n" for rule in rules) + "]\n"


def scanner(tree, name="gpu-01"):
    return Scanner(Host(name, tree.root, tree.root.parent / "state"))


def scan(tree, *rules, marks=None, using=None):
    return (using or scanner(tree)).scan(devicefile.parse(text(*rules)), marks or {})


def devices(tree, *rules, **options):
    return {device.address: device for device in scan(tree, *rules, **options).devices}


def device(tree, *rules, **options):
    (only,) = scan(tree, *rules, **options).devices
    return only


def figures(device, key=""):
    """Total, existing mdevs that count against it, and room."""
    offer = device.offer(key)
    return offer.total, sum(occupant.offer == key for occupant in device.occupants), room(device)[key]


def free_places(device):
    taken = {occupant.place for occupant in device.occupants}
    return [place.key for place in device.places if not place.blocked and place.key not in taken]


def is_withheld(device, *words, health=Health.BLOCKED):
    assert device.health is health, device.reason
    for word in words:
        assert word in device.reason
    return True
