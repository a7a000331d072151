"""One cloud's databases and virtual hosts, on the machine's own MariaDB and RabbitMQ."""

import shutil
import subprocess

from tests.cloud.site import PASSWORD

SQL = ("mariadb", "--batch", "--skip-column-names", "--execute")


def missing():
    """Why this machine cannot hold a cloud, or None."""
    for server, probe in (
        ("MariaDB", (*SQL, "SELECT 1 FROM mysql.user")),
        ("RabbitMQ", ("rabbitmqctl", "ping")),
    ):
        if not shutil.which(probe[0]) or subprocess.run(probe, capture_output=True).returncode:
            return f"no running {server} that `{probe[0]}` can administer"
    return None


class Storage:
    def __init__(self, site, processes):
        self._prefix, self._run = site.prefix, processes.run
        self._accounts = [f"{site.prefix}user@'{host}'" for host in ("127.0.0.1", "localhost")]

    def prepare(self):
        pattern = self._prefix.replace("_", r"\_")
        for account in self._accounts:
            self.sql(f"CREATE USER {account} IDENTIFIED BY '{PASSWORD}'; GRANT ALL ON `{pattern}%`.* TO {account}")

    def remove(self):
        for name in self._ours(self.sql("SHOW DATABASES")):
            self.sql(f"DROP DATABASE {name}")
        self.sql(f"DROP USER IF EXISTS {', '.join(self._accounts)}")
        for name in self._vhosts():
            self._run("rabbitmqctl", "delete_vhost", name)

    def sql(self, statements, database=None):
        return self._run(*SQL, statements, *([self._prefix + database] if database else []))

    def new_database(self, name):
        """Make it anew, and return its URL."""
        full = self._prefix + name
        self.sql(f"DROP DATABASE IF EXISTS {full}; CREATE DATABASE {full} CHARACTER SET utf8")
        return self.database_url(name)

    def database_url(self, name):
        return f"mysql+pymysql://{self._prefix}user:{PASSWORD}@127.0.0.1/{self._prefix}{name}"

    def new_vhost(self, name):
        """Make it anew, and return its URL."""
        full = self._prefix + name
        if full in self._vhosts():
            self._run("rabbitmqctl", "delete_vhost", full)
        self._run("rabbitmqctl", "add_vhost", full)
        self._run("rabbitmqctl", "set_permissions", "--vhost", full, "guest", ".*", ".*", ".*")
        return self.vhost_url(name)

    def vhost_url(self, name):
        return f"rabbit://guest:guest@127.0.0.1:5672/{self._prefix}{name}"

    def _vhosts(self):
        return self._ours(self._run("rabbitmqctl", "--silent", "list_vhosts"))

    def _ours(self, listing):
        return [name for name in listing.splitlines() if name.startswith(self._prefix)]
