"""The emulated NVMe drive, which has two namespaces and no sanitize."""

import shlex
import subprocess
import sys

import pytest

from tests.kernel.guest import MACHINE
from tests.support.waiting import until

DRIVE = "0000:03:00.0"
FUNCTION = f"/sys/bus/pci/devices/{DRIVE}"
ZEROES = ["00000000"] * 2
DETACH = """
import glob, os, struct
from accelsvc.drivers.kernel.nvme import Controller, Opcode
node = "/dev/" + os.listdir("/sys/bus/pci/devices/0000:03:00.0/nvme")[0]
drive = Controller(os.open(node, os.O_RDWR))
drive._send(Opcode.NAMESPACE_ATTACHMENT, 2, 1, struct.pack("<HH", 1, drive.features().controller_id))
assert drive.attached() == [1]
"""


@pytest.fixture(scope="module", autouse=True)
def selected(guest, running):
    rules = guest.run("cat /etc/devices.yaml")
    guest.write("/etc/devices.yaml", f"{rules}\n  - {{driver: pci, match: {{address: '{DRIVE}'}}}}\n")
    until(lambda: running.unreserved(DRIVE) == 1, 400)  # privsep starts slowly here
    yield
    guest.write("/etc/devices.yaml", rules)


@pytest.fixture(scope="module")
def boot(guest, tmp_path_factory):
    """Runs a guest with the drive. It scribbles on each namespace, and gives what it found there."""
    work = tmp_path_factory.mktemp("scribble")
    build = f"gcc -c -m32 {MACHINE}/scribble.S && ld -m elf_i386 -Ttext 0x7c00 --oformat binary scribble.o -o sector"
    subprocess.run(build, shell=True, check=True, cwd=work)
    sector = (work / "sector").read_bytes()
    guest.run(f"echo {sector.hex().upper()} | basenc -d --base16 >/run/boot.img; truncate -s 1M /run/boot.img")

    def boot():
        move(guest, "vfio-pci")
        return guest.run(
            "modprobe vfio_iommu_type1; qemu-system-x86_64 -accel tcg -m 32 -nodefaults -display none -serial stdio"
            " -device isa-debug-exit,iobase=0xf4 -drive if=none,id=boot,file=/run/boot.img,format=raw"
            f" -device ide-hd,drive=boot,bootindex=0 -device vfio-pci,host={DRIVE} || test $? = 5"
        ).split()

    boot.pattern = [sector[3::-1].hex()] * 2
    return boot


def driver(guest):
    return guest.run(f"basename $(readlink {FUNCTION}/driver)")


def move(guest, to):
    """As libvirt does."""
    if driver(guest) != to:
        guest.run(
            f"echo {'' if to == 'nvme' else to} >{FUNCTION}/driver_override; echo {DRIVE} >{FUNCTION}/driver/unbind;"
            f"echo {DRIVE} >/sys/bus/pci/drivers_probe"
        )


def disks(guest, count=2):
    found = guest.run("lsblk -dnpo NAME,SERIAL | awk '$2 == \"disk0\" {print $1}'").split()
    assert len(found) == count
    return found


def reason(service):
    return service.device(DRIVE).get("reason") or ""


def traits(service):
    return service.placement("GET", f"resource_providers/{service.provider(DRIVE)}/traits")["traits"]


def test_a_drive_that_the_host_has_mounted_or_has_data_on_is_not_offered(guest, service):
    service.shows(DRIVE, 1)
    disk = until(lambda: disks(guest))[1]
    guest.run(f"mkfs.ext4 -q {disk}; mkdir /run/mounted; mount {disk} /run/mounted; udevadm trigger {disk}")
    until(lambda: "is mounted on /run/mounted" in reason(service))
    service.shows(DRIVE, 0)
    guest.run(f"umount /run/mounted; udevadm trigger {disk}")
    until(lambda: "holds data (ext4)" in reason(service))
    guest.run(f"wipefs -a {disk}")
    service.shows(DRIVE, 1)


def test_the_next_guest_reads_zeroes_from_a_drive_that_stays_on_vfio(guest, service, boot):
    service.shows(DRIVE, 1)
    arq = service.bind(DRIVE, CUSTOM_PCI=1)
    assert arq["attach_handle_info"]["stateful"] is True
    assert boot() == ZEROES
    assert boot() == boot.pattern
    assert "HW_NVME_WZS" in traits(service)
    service.release(arq)
    service.shows(DRIVE, 1)
    assert driver(guest) == "vfio-pci"
    assert "HW_NVME_WZS" in traits(service)
    arq = service.bind(DRIVE, CUSTOM_PCI=1)
    assert boot() == ZEROES
    service.release(arq)
    service.shows(DRIVE, 1)


def test_an_erase_waits_for_the_host_to_let_go_and_reaches_a_detached_namespace(guest, service, boot):
    service.shows(DRIVE, 1)
    arq = service.bind(DRIVE, CUSTOM_PCI=1)
    assert boot() == ZEROES
    move(guest, "nvme")
    until(lambda: disks(guest))
    guest.run(f"{sys.executable} -c {shlex.quote(DETACH)}")
    (disk,) = until(lambda: disks(guest, 1))
    # Like a ZFS pool, this shows in no mount table and no list of holders.
    hold = f"import os, time; os.open('{disk}', os.O_RDONLY | os.O_EXCL); print(flush=True); time.sleep(900)"
    holder = guest.run(f"{sys.executable} -S -c {shlex.quote(hold)} >/run/held 2>&1 & echo $!")
    until(lambda: guest.succeeds("test -s /run/held"))
    service.release(arq)
    until(lambda: "in a pool or held by a program" in service.problems())
    assert not guest.succeeds(f"cmp -n 8192 {disk} /dev/zero")
    guest.run(f"kill {holder}")
    service.shows(DRIVE, 1)
    for disk in disks(guest):
        guest.run(f"cmp -n $(blockdev --getsize64 {disk}) {disk} /dev/zero")
