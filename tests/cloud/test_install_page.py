"""The configuration that doc/install.rst gives, with only its addresses and passwords changed."""

import re
import textwrap
from pathlib import Path

from tests.cloud import accelerators, keystone
from tests.cloud.site import PASSWORD

PAGE = Path(__file__).parents[2] / "doc/install.rst"


def test_a_server_boots_on_the_documented_configuration(cloud, servers):
    text = textwrap.dedent(re.search(r"code-block:: ini\n((?:\n|    .*\n)+)", PAGE.read_text())[1])
    for pattern, ours in {
        r"rabbit://.*": cloud.storage.vhost_url("accelsvc"),
        r"mysql\+pymysql://.*": cloud.storage.database_url("accelsvc"),
        r"https://.*": keystone.auth_url(cloud.site),
        r"username = .*": "username = accelerator",
        r"PASSWORD": PASSWORD,
        r"memcached_servers = .*": "",
    }.items():
        text, count = re.subn(pattern, ours, text)
        assert count, pattern
    accelerators.clear(cloud)
    cloud.accelsvc.prepare()
    cloud.accelsvc.config.write_text(text)
    cloud.accelsvc.start()

    server = servers.boot(servers.flavor({"resources:FPGA": "1"}))

    assert len(servers.attached(server)) == 1
