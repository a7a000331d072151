"""The routes that need no token."""

from msgspec import Struct

from accelsvc.api import versions
from accelsvc.api.call import Call
from accelsvc.api.fields import Link
from accelsvc.db import schema


class Version(Struct):
    id: str
    links: list[Link]
    status: str = "CURRENT"
    min_version: str = versions.text(versions.MIN)
    max_version: str = versions.text(versions.MAX)


class Versions(Struct):
    versions: list[Version]
    default_version: Version
    name: str = "OpenStack Accelerator API"
    description: str = "accelsvc offers GPUs, PCI devices and mediated devices to Nova."


class Healthy(Struct):
    status: str = "OK"


def root(call: Call) -> Versions:
    """List the major versions."""
    version = Version("v2", [{"rel": "self", "href": f"{call.base_url}/v2"}])
    return Versions([version], version)


def v2(call: Call) -> Version:
    """Show the range of microversions."""
    return Version("v2.0", [{"rel": "self", "href": f"{call.base_url}/v2/"}])


def healthcheck(call: Call) -> Healthy:
    """Answer 200 if the database does and has this release's schema, and else 503. Nova's calls need nothing more."""
    call.db.run(schema.check_health)
    return Healthy()
