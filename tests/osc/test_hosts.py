from tests.support.waiting import until


def test_list_and_its_filter(openstack, site):
    site.settle()
    devices = len(site.api.get("/v2/devices")["devices"])
    healthy = {"state": "up", "status": "enabled", "placement_synced": True, "problems": []}
    assert openstack.json("host list") == [{"name": site.host, "devices": devices} | healthy]
    assert openstack.json("host list --state down") == []
    assert openstack.ok("host list --long -f value -c hostname") == f"{site.host}\n"


def test_show_lists_the_devices_with_their_reasons(openstack, site):
    devices = {device["address"]: device for device in openstack.json(f"host show {site.host}")["devices"]}
    assert devices["mtty"]["places"]["free"] == 24
    assert "kept for the host" in devices["0000:d8:00.0"]["reason"]
    assert "mtty mtty: ok, 24 free" in openstack.ok(f"host show {site.host}")


def test_a_bad_file_shows_as_a_problem(openstack, site):
    path = site.state / "devices.yaml"
    good = path.read_text()
    with path.open("a") as rules:
        rules.write("  - driver: nvidia\n    tpye: T4-2Q\n")
    try:
        (problem,) = until(lambda: openstack.json("host list")[0]["problems"])
        assert "tpye" in problem
        assert "tpye" in openstack.ok("host list --sort-column problems")
    finally:
        site.select(good)
        until(lambda: not site.view()["problems"])


def test_rescan_finds_what_sent_no_event(openstack, site):
    for available in (3, 4):
        site.tree.set("mdpy", **{"mdev_supported_types/mdpy-vga/available_instances": available})
        assert openstack.ok(f"host rescan {site.host}") == ""
        until(lambda available=available: site.device("mdpy")["places"]["free"] == available, seconds=30)


def test_delete_waits_for_the_last_server_and_an_unknown_name_stops_no_other(openstack, site):
    (arq,) = site.boot(site.api.profile({"resources:CUSTOM_PCI": "1"}))
    assert openstack.refusal(f"host delete {site.host}") == (
        f"host {site.host} has 1 bound accelerator requests (HTTP 409)"
    )
    site.delete(arq["instance_uuid"])
    until(lambda: site.device("0000:5e:00.0")["places"]["free"])

    assert openstack.refusal(f"host delete nowhere {site.host}") == "host nowhere was not found (HTTP 404)"
    assert "Host delete by" in (site.state / "log").read_text()
    with (site.state / "devices.yaml").open("a") as rules:
        rules.write("# a change makes the agent report, which brings the host back\n")
    until(lambda: site.device("mtty")["places"]["free"] == 24)
    site.settle()


def test_a_name_cannot_reach_another_route(openstack, site):
    for name in ("''", "..", f"{site.host}/rescan"):
        assert "is not a name" in openstack.refusal(f"host show {name}")
    for name in (f"{site.host}?a=b", f"{site.host}#", "%2e%2e", "grüße"):
        assert openstack.refusal(f"host show '{name}'") == f"host {name} was not found (HTTP 404)"
