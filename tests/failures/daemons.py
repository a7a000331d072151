"""Private MariaDB, Galera, RabbitMQ and Placement servers. Every port of theirs is on loopback."""

import getpass
import os
import shutil
import sys
from pathlib import Path

from tests.support.processes import Process, run
from tests.support.servers import DatabaseServer, free_port, listens, missing, program
from tests.support.waiting import until

SMALL = ["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M", f"--user={getpass.getuser()}"]
RABBITMQ4 = Path(os.environ.get("ACCELSVC_TEST_RABBITMQ4", "~/.cache/accelsvc-rabbitmq4")).expanduser()
GALERA = [Path("/usr/lib/galera/libgalera_smm.so"), Path("/usr/lib64/galera-4/libgalera_smm.so")]


def blank_data_directory(folder):
    install = [program("mariadb-install-db"), "--no-defaults", f"--datadir={folder}", "--skip-test-db"]
    run(*install, "--auth-root-authentication-method=normal", *SMALL)
    return folder


class MariaDB(Process, DatabaseServer):
    def __init__(self, folder, blank, *options):
        shutil.copytree(blank, folder)
        self.port = free_port()
        DatabaseServer.__init__(self, f"mysql+pymysql://root@127.0.0.1:{self.port}")
        self.url = self.url_of("accelsvc")
        argv = [program("mariadbd", "/usr/sbin"), "--no-defaults", f"--datadir={folder}", "--socket=socket", *SMALL]
        argv += ["--bind-address=127.0.0.1", f"--port={self.port}", "--max-connections=500", *options]
        Process.__init__(self, folder.with_suffix(".log"), argv, self.answers)

    def status(self, name):
        return self.sql("SHOW GLOBAL STATUS LIKE %s", name)[0][1]


class GaleraNode(MariaDB):
    def __init__(self, folder, blank, peer=None):
        """`peer` runs and holds no data yet, so this node can claim its state and needs no transfer."""
        library = next(filter(Path.exists, GALERA), None) or missing("no Galera library")
        self.address = f"127.0.0.1:{free_port()}"
        options = [
            *("--wsrep-on=ON", f"--wsrep-provider={library}", "--wsrep-sst-method=skip"),
            *("--binlog-format=ROW", "--innodb-autoinc-lock-mode=2", f"--wsrep-node-address={self.address}"),
            f"--wsrep-cluster-address=gcomm://{peer.address if peer else ''}",
            f"--wsrep-provider-options=gmcast.listen_addr=tcp://{self.address};"
            f"ist.recv_addr=127.0.0.1:{free_port()};gcache.size=16M",
        ]
        if peer:
            history, position = peer.status("wsrep_local_state_uuid"), peer.status("wsrep_last_committed")
            options.append(f"--wsrep-start-position={history}:{position}")
        super().__init__(folder, blank, *options)
        if peer:
            (folder / "grastate.dat").write_text(f"version: 2.1\nuuid: {history}\nseqno: {position}\n")

    def expel(self, other):
        """Cut the other node off for good. This one keeps the quorum."""
        self.sql("SET GLOBAL wsrep_provider_options = 'pc.weight=2'")
        other.sql("SET GLOBAL wsrep_provider_options = 'gmcast.isolate=1'")
        until(lambda: self.status("wsrep_cluster_size") == "1" and other.status("wsrep_ready") == "OFF")


class RabbitMQ(Process):
    """Start `port_mapper` first, or Erlang starts one that outlives the tests."""

    def __init__(self, folder, server_folder="/usr/lib/rabbitmq/bin", erlang_folder="/usr/bin"):
        """The `rabbitmq-server` on the PATH would not do: it is a wrapper that turns into the system's own broker."""
        folder.mkdir()
        self.folder = folder
        port, mapper_port = free_port(), free_port()
        self.url = f"rabbit://guest:guest@127.0.0.1:{port}/"
        (folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{port}\n")
        (folder / "plugins").write_text("[].\n")
        erlang = {"HOME": folder, "ERL_EPMD_ADDRESS": "127.0.0.1", "ERL_EPMD_PORT": mapper_port}
        erlang["PATH"] = os.pathsep.join([str(erlang_folder), *os.get_exec_path()])
        self.port_mapper = Process(
            folder / "epmd.log", [program("epmd", erlang_folder)], lambda: listens(mapper_port), erlang
        )
        settings = {
            "NODENAME": "accelsvc-test@localhost",
            "DIST_PORT": free_port(),
            "CONFIG_FILE": folder / "rabbitmq.conf",
            "CONF_ENV_FILE": folder / "none",
            "ADVANCED_CONFIG_FILE": folder / "none",
            "ENABLED_PLUGINS_FILE": folder / "plugins",
            "MNESIA_BASE": folder / "data",
            "LOG_BASE": folder,
            "SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1} +sbwt none +S 2",
        }
        argv = [program("rabbitmq-server", server_folder)]
        env = erlang | {f"RABBITMQ_{name}": value for name, value in settings.items()}
        super().__init__(folder.with_suffix(".log"), argv, lambda: " completed with " in self.log, env)


class RabbitMQ4(RabbitMQ):
    """From conda-forge, set to refuse the deprecated features that 4.3 refuses by default."""

    def __init__(self, folder):
        if not (RABBITMQ4 / "lib/rabbitmq/sbin").is_dir():
            missing(f"no RabbitMQ 4 in {RABBITMQ4}; see tools/failure-suite")
        super().__init__(folder, RABBITMQ4 / "lib/rabbitmq/sbin", RABBITMQ4 / "bin")
        self._settings = (folder / "rabbitmq.conf").read_text() + "deprecated_features.permit.global_qos = false\n"
        self.permit_transient_queues(False)

    def permit_transient_queues(self, permit):
        """From its next start."""
        line = f"deprecated_features.permit.transient_nonexcl_queues = {str(permit).lower()}\n"
        (self.folder / "rabbitmq.conf").write_text(self._settings + line)

    def erase(self):
        """Kill it, and have it start next as a new broker."""
        self.kill()
        shutil.rmtree(self.folder / "data", ignore_errors=True)
        self.permit_transient_queues(False)


class Placement(Process):
    def __init__(self, folder):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        argv = [sys.executable, Path(__file__).with_name("serve_placement.py"), folder / "placement.sqlite", port]
        super().__init__(folder / "placement.log", argv, lambda: listens(port))
