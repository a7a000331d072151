from tests.cloud import tempest


def test_cyborgs_tempest_plugin_passes(cloud):
    cloud.accelsvc.serve()

    result = tempest.run(cloud)

    assert not result["failed"], "\n".join(f"{name}\n{trace}" for name, trace in result["failed"].items())
    assert sorted(result["excluded"]) == tempest.excluded()
    # That class needs a real card and a guest to log in to.
    assert [name for name in result["skipped"] if "TestPCIDriverLifecycle" not in name] == []
    assert len(result["passed"]) == 41
