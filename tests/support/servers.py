"""The database servers and the broker of this machine, where it has them.

ACCELSVC_TEST_MYSQL and ACCELSVC_TEST_POSTGRESQL name accounts that may create databases.
"""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from uuid import uuid4

import pytest
import sqlalchemy as sa

ADMIN_URLS = {
    "mysql": os.environ.get("ACCELSVC_TEST_MYSQL", "mysql+pymysql://root@127.0.0.1"),
    "postgresql": os.environ.get("ACCELSVC_TEST_POSTGRESQL", "postgresql+psycopg2://postgres@127.0.0.1/postgres"),
}
BACKENDS = ["sqlite", *ADMIN_URLS]


def missing(what):
    """Skip, or fail where everything must run."""
    if os.environ.get("ACCELSVC_TESTS_REQUIRE_ALL") == "1":
        pytest.fail(f"{what}, and ACCELSVC_TESTS_REQUIRE_ALL forbids skipping")
    pytest.skip(what)


@contextmanager
def database(backend, folder):
    """The URL of an empty database, which is dropped afterwards."""
    name = f"accelsvc_test_{uuid4().hex[:12]}"
    if backend == "sqlite":
        yield f"sqlite:///{folder}/{name}.sqlite"
        return
    url = sa.make_url(ADMIN_URLS[backend])
    admin = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    try:
        with admin.connect() as conn:
            conn.exec_driver_sql(f"CREATE DATABASE {name}")
    except sa.exc.DBAPIError:
        missing(f"no {backend} server takes {url}; set ACCELSVC_TEST_{backend.upper()}")
    try:
        yield url.set(database=name).render_as_string(hide_password=False)
    finally:
        with admin.connect() as conn:
            conn.exec_driver_sql(f"DROP DATABASE {name}" + (" WITH (FORCE)" if backend == "postgresql" else ""))


@contextmanager
def broker():
    """The transport URL of a virtual host of its own on the local RabbitMQ."""
    name = f"accelsvc_test_{uuid4().hex[:12]}"
    control = shutil.which("rabbitmqctl")
    if not control or subprocess.run([control, "add_vhost", name], capture_output=True).returncode:
        missing("no RabbitMQ that rabbitmqctl can administer")
    try:
        subprocess.run([control, "set_permissions", "-p", name, "guest", *[".*"] * 3], capture_output=True, check=True)
        yield f"rabbit://guest:guest@127.0.0.1:5672/{name}"
    finally:
        subprocess.run([control, "delete_vhost", name], capture_output=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(probe, seconds=60):
    """The first true result of `probe`. A failed assertion or connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = probe()
            assert result, f"still {result!r} after {seconds} s"
            return result
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)
