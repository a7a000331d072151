import os

import pytest

from accelsvc.model.errors import ConfigError
from tests.host.scans import text

WITH_NOTHING_TO_OFFER = {"nvme-host-disk-same-id", "qat-c62x-vfio-denylist"}


def test_the_starter_file_offers_the_vfs_of_a_card_that_has_them(run, host):
    host.function("0000:05:00.0", "1002", "74a1", "120000", "gim")
    host.enable_vfs("0000:05:00.0", 8, "74b5", "vfio-pci")
    (card,) = run(host, "-f", "json", rules=run(host, "-f", "json")[1]["starter"])[1]["devices"]
    assert card["offers"][0]["room"] == 8


def test_the_table_says_by_which_rule_and_why_not(run, recorded):
    rules = text("driver: fake, hosts: other", "driver: nvidia, type: T4-4Q")
    status, output = run(recorded("nvidia-t4"), "--host", "gpu-01", rules=rules)
    rows = [[cell.strip() for cell in line.split("|")[3:-1]] for line in output.splitlines() if "| 0000" in line]
    assert rows == [["2 (nvidia)", "ok", "VGPU", "T4-4Q", "4", "0", room] for room in "04"]
    assert "0000:3b:00.0: the card serves one size at a time, and GRID T4-2Q" in output
    assert status == 0


def test_the_table_names_the_places_that_are_held_back(run, recorded):
    rules = text("exclude: true, match: {address: '3b:02.[01]'}", "driver: pci, match: {product_id: 154c}")
    assert "0000:3b:02.0, 0000:3b:02.1: excluded by rule 1" in run(recorded("passthrough-mixed"), rules=rules)[1]


def test_a_rule_that_does_not_suit_its_card_is_a_problem(run, recorded):
    status, output = run(recorded("nvidia-t4"), rules=text("driver: nvidia, type: T4-3Q"))
    assert status == 1
    assert "Problem: rule 1 does not suit 0000:3b:00.0" in output


def test_a_file_that_was_named_must_exist(run, host, tmp_path):
    with pytest.raises(ConfigError, match="no such file"):
        run(host, "--device-config", str(tmp_path / "typo.yaml"))


def test_it_changes_nothing(run, host, tmp_path):
    host.l40s("0000:26:00.0")
    _, result = run(host, "-f", "json", rules=text("driver: nvidia, type: L40S-8Q, count: 6, unmanaged: true"))
    assert result["devices"][0]["offers"][0]["room"] == 6
    assert host.vgpu_types("0000:26:00.0") == {}
    assert sorted(os.listdir(tmp_path)) == ["device_config", "sys"]
