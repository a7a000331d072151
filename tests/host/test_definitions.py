import pytest

from accelsvc.drivers.kernel import definitions

FIRST, OWN = "pid:[4026531836]", "pid:[4026532444]"
HOST = [("8:1", "/", "/")]
IMAGE = [("0:50", "/", "/"), ("8:1", "/var/lib/docker/hosts", "/etc/hosts")]


@pytest.mark.parametrize(
    ("namespace", "mounts", "visible"),
    [
        (FIRST, HOST, True),
        (FIRST, [*HOST, ("8:1", "/etc", "/etc"), ("0:9", "/", "/tmp")], True),
        (FIRST, [*HOST, ("0:9", "/", "/etc/mdevctl.d")], False),
        (FIRST, IMAGE, False),
        (FIRST, [("8:1", "/var/lib/machines/agent", "/")], False),
        (FIRST, [("0:4", "/", "/proc")], False),
        (OWN, IMAGE, False),
        (OWN, [*IMAGE, ("8:1", "/etc/mdevctl.d", "/etc/mdevctl.d")], True),
    ],
)
def test_only_the_machines_own_or_a_mounted_directory_counts(tmp_path, namespace, mounts, visible):
    for process, table in (("self", mounts), ("1", HOST if namespace == FIRST else mounts)):
        (tmp_path / process / "ns").mkdir(parents=True)
        (tmp_path / process / "ns/pid").symlink_to(namespace)
        rows = [f"2 1 {device} {root} {point} rw - ext4 x rw\n" for device, root, point in table]
        (tmp_path / process / "mountinfo").write_text("".join(rows))
    assert definitions.are_visible(tmp_path) is visible
