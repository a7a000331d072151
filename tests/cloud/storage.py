"""One cloud's databases and virtual hosts, on the machine's own MariaDB and RabbitMQ."""

from tests.cloud.site import PASSWORD
from tests.support.processes import run
from tests.support.servers import MARIADB, RABBITMQ


def missing():
    """Why this machine cannot hold a cloud, or None."""
    if not MARIADB.answers():
        return f"no MariaDB takes {MARIADB.admin_url}; set ACCELSVC_TEST_MYSQL"
    return None if RABBITMQ.answers() else "no running RabbitMQ that `rabbitmqctl` can administer"


class Storage:
    def __init__(self, site):
        self._prefix = site.prefix
        self._accounts = [f"{site.prefix}user@'{host}'" for host in ("127.0.0.1", "localhost")]

    def prepare(self):
        pattern = self._prefix.replace("_", r"\_")
        for account in self._accounts:
            MARIADB.sql(f"CREATE USER {account} IDENTIFIED BY '{PASSWORD}'")
            MARIADB.sql(f"GRANT ALL ON `{pattern}%`.* TO {account}")

    def remove(self):
        for name in self._ours(name for (name,) in MARIADB.sql("SHOW DATABASES")):
            MARIADB.drop(name)
        MARIADB.sql(f"DROP USER IF EXISTS {', '.join(self._accounts)}")
        for name in self._ours(RABBITMQ.vhosts()):
            RABBITMQ.drop(name)

    def connect(self, database):
        return MARIADB.connect(self._prefix + database)

    def sql(self, statement, database=None):
        """The rows of one statement as text: a line for each, with tabs between its values."""
        rows = MARIADB.sql(statement, database=database and self._prefix + database)
        return "".join("\t".join(map(str, row)) + "\n" for row in rows)

    def dump(self, database, file):
        run("mariadb-dump", "--single-transaction", f"--result-file={file}", *self._login(database))

    def load(self, database, file):
        run("mariadb", f"--execute=source {file}", *self._login(database))

    def _login(self, database):
        server = MARIADB.admin_url
        account = (f"--user={self._prefix}user", f"--password={PASSWORD}")
        return f"--host={server.host}", f"--port={server.port or 3306}", *account, self._prefix + database

    def new_database(self, name):
        """Make it anew, and return its URL."""
        MARIADB.drop(self._prefix + name)
        MARIADB.sql(f"CREATE DATABASE {self._prefix}{name} CHARACTER SET utf8")
        return self.database_url(name)

    def database_url(self, name):
        return MARIADB.url_of(self._prefix + name, username=f"{self._prefix}user", password=PASSWORD)

    def new_vhost(self, name):
        """Make it anew, and return its URL."""
        if self._prefix + name in RABBITMQ.vhosts():
            RABBITMQ.drop(self._prefix + name)
        RABBITMQ.create(self._prefix + name)
        return self.vhost_url(name)

    def vhost_url(self, name):
        return RABBITMQ.url_of(self._prefix + name)

    def _ours(self, names):
        return [name for name in names if name.startswith(self._prefix)]
