"""openstack accelerator arq release"""

from argparse import ArgumentParser, Namespace
from typing import Any

from osc_lib.command import command

from accelsvc.osc.commands import for_each
from accelsvc.osc.service import Service


class ReleaseArqs(command.Command):
    """Delete bound ARQs that Nova has left behind. A server that still needs one can no longer start"""

    def get_parser(self, prog_name: str) -> Any:
        parser: ArgumentParser = super().get_parser(prog_name)
        parser.add_argument("arqs", metavar="<arq>", nargs="+", help="The UUID of an accelerator request")
        parser.add_argument("--reason", metavar="<reason>", help="For the service's log")
        return parser

    def take_action(self, parsed_args: Namespace) -> int:
        service, reason = Service(self), parsed_args.reason
        return for_each(
            self, parsed_args.arqs, lambda uuid: service.post("accelerator_requests", uuid, "release", reason=reason)
        )
