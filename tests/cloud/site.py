"""Where one cloud keeps its files, and which ports it takes."""

import configparser
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

HOME = Path(os.environ.get("ACCELSVC_CLOUD_HOME", "~/.cache/accelsvc-cloud")).expanduser().absolute()
DEFAULT_NAME = os.environ.get("ACCELSVC_CLOUD_NAME", "suite")
DEFAULT_PORT = int(os.environ.get("ACCELSVC_CLOUD_PORT", "21000"))
PASSWORD = "cloud"  # of every account; all of them are on loopback
COMPUTES = ("compute-1", "compute-2")
# "accelerator" comes last because each further accelsvc API takes the next port.
SERVICES = ("keystone", "placement", "nova", "glance", "neutron", "cyborg", "accelerator")
PORTS = 20


class CloudError(Exception):
    pass


@dataclass(frozen=True)
class Site:
    """Clouds can run side by side if their names differ and their first ports are `PORTS` apart."""

    name: str = DEFAULT_NAME
    first_port: int = DEFAULT_PORT

    def __post_init__(self):
        # Without "_", no cloud's prefix starts with another's.
        if not re.fullmatch(r"[a-z0-9]{1,16}", self.name):
            raise CloudError(f"a cloud's name is 1 to 16 lower-case letters and digits, not {self.name!r}")

    @property
    def state(self):
        return HOME / "state" / self.name

    @property
    def etc(self):
        return self.state / "etc"

    @property
    def prefix(self):
        """Of its databases and virtual hosts."""
        return f"acloud_{self.name}_"

    def log(self, name):
        return self.state / f"{name}.log"

    def port(self, service, index=0):
        return self.first_port + SERVICES.index(service) + index

    def url(self, service, index=0):
        return f"http://127.0.0.1:{self.port(service, index)}"

    def check_ports(self):
        for port in range(self.first_port, self.first_port + PORTS):
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                raise CloudError(f"port {port} is taken; set ACCELSVC_CLOUD_PORT") from None

    def configure(self, filename, *layers):
        """Write an INI file from maps of section to options. A later map overrides an earlier one."""
        parser = configparser.RawConfigParser(default_section="")
        for layer in layers:
            parser.read_dict(layer)
        path = self.etc / filename
        with path.open("w") as file:
            parser.write(file)
        return path
