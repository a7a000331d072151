"""What OpenStackClient asks of a plugin. Every `openstack` command imports this, so it stays light."""

from argparse import ArgumentParser

# Not "accelerator": OpenStackClient skips a plugin that is named like one of its own.
API_NAME = "accelsvc"
API_VERSION_OPTION = "os_accelsvc_api_version"
DEFAULT_API_VERSION = "1"  # names the group of commands; the microversion is in `service`


def build_option_parser(parser: ArgumentParser) -> ArgumentParser:
    return parser
