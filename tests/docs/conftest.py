import pytest

from tests.osc import shell

pytest.register_assert_rewrite("tests.docs.pages")


@pytest.fixture(scope="session")
def worker():
    with shell.openstack() as command:
        yield command
