"""systemctl VERB UNIT for the sandbox: runs devstack's units, and Apache, as processes of a test cloud."""

import os
import shlex
import sys
from pathlib import Path

from tests.cloud.cloud import Cloud
from tests.cloud.site import DEFAULT_PORT, PORTS, Site
from tests.devstack.sandbox import read_ini

SITE = Site("devstack", DEFAULT_PORT + PORTS)
APACHE = Path("/usr/sbin/apache2")
MODULES = ("mpm_event", "authz_core", "proxy", "proxy_uwsgi")


def move_socket(root, path):
    """Devstack fixes the folder of uWSGI's sockets."""
    path.write_text(path.read_text().replace("/var/run/uwsgi", str(root)))


def start_apache(processes, root):
    move_socket(root, root / "apache/accelsvc-api.conf")
    move_socket(root, root / "etc/accelsvc-uwsgi.ini")
    lines = [
        *(f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so" for name in MODULES),
        f"Listen 127.0.0.1:{SITE.port('accelerator')}",
        "ServerName 127.0.0.1",
        "User nobody",
        "Group nogroup",
        "PidFile apache.pid",
        f"ErrorLog {SITE.log('apache')}",
        "Include apache/*.conf",
    ]
    (root / "apache.conf").write_text("\n".join(lines))
    processes.spawn("apache", APACHE, "-d", root, "-f", "apache.conf", "-DFOREGROUND")


def main(verb, unit=None):
    root, processes = Path(os.environ["SANDBOX"]), Cloud(SITE).processes
    if (verb, unit) == ("restart", "apache2"):
        start_apache(processes, root)
    elif verb == "start":
        processes.spawn(unit, *shlex.split(read_ini(root / "systemd" / unit)["Service"]["execstart"]))
    elif verb == "stop":
        processes.terminate(unit)


if __name__ == "__main__":
    main(*sys.argv[1:])
