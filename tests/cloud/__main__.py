"""Run the test cloud by hand. ACCELSVC_CLOUD_NAME and ACCELSVC_CLOUD_PORT choose which one."""

import argparse
import shlex
import sys
from pathlib import Path

from tests.cloud import keystone, venv
from tests.cloud.accelerators import FAKE_DEVICE, Agent
from tests.cloud.cloud import Cloud
from tests.cloud.site import COMPUTES, CloudError
from tests.support.processes import ProgramFailed


def up(cloud, args):
    cloud.up(args.nova)
    print(f"configuration and logs: {cloud.site.state}")


def serve(cloud, args):
    options = {}
    for section, option, value in args.set:
        options.setdefault(section, {})[option] = value
    if args.service == "cyborg":
        cloud.cyborg.serve(options)
    else:
        devices = args.devices.read_text() if args.devices else FAKE_DEVICE
        sysfs = args.sysfs and args.sysfs.resolve()
        cloud.accelsvc.serve([Agent(host, devices, sysfs) for host in COMPUTES], options)


def env(cloud, args):
    for key, value in keystone.openrc(cloud.site, args.user).items():
        print(f"export {key}={value}")
    print(f'export PATH="$PATH":{shlex.quote(str(venv.BIN))}')


def parse():
    parser = argparse.ArgumentParser("python -m tests.cloud", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(name, action, text):
        subparser = commands.add_parser(name, help=text)
        subparser.set_defaults(action=action)
        return subparser.add_argument

    add = command("up", up, "start Keystone and Placement afresh")
    add("--nova", action="store_true", help="also Nova, Glance and Neutron")
    add = command("serve", serve, "start an accelerator service on an empty database")
    add("service", choices=("accelsvc", "cyborg"))
    add("--devices", type=Path, help="accelsvc's devices.yaml (default: the fake driver)")
    add("--sysfs", type=Path, help="the tree that its agents read as /sys")
    add("--set", nargs=3, action="append", default=[], metavar=("SECTION", "OPTION", "VALUE"))
    add = command("env", env, "print shell exports for the openstack command")
    add("user", nargs="?", default="admin", choices=keystone.USERS)
    command("kill", lambda cloud, args: cloud.processes.kill(args.name), "SIGKILL one process")("name")
    command("start", lambda cloud, args: cloud.processes.start(args.name), "start it again")("name")
    command("down", lambda cloud, _: cloud.down(), "stop everything, and drop its databases and virtual hosts")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse()
    try:
        arguments.action(Cloud(), arguments)
    except (CloudError, ProgramFailed, OSError) as error:
        sys.exit(str(error))
