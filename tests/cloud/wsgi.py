"""Serving another project's WSGI application with gunicorn."""

from tests.cloud import venv
from tests.support.client import Client


def serve(cloud, name, module, *, port=None, workers=1, argv=(), first="sys", **env):
    """Start it. `first` is a module to import before it. Requests go to the log `NAME-access`."""
    site = cloud.site
    launcher = "serve_" + name.replace("-", "_")
    # The services parse sys.argv, which would be gunicorn's own.
    (site.etc / f"{launcher}.py").write_text(
        f"import sys\nsys.argv = {[name, *map(str, argv)]}\nimport {first}\nfrom {module} import application\n"
    )
    cloud.processes.spawn(
        name,
        venv.BIN / "gunicorn",
        f"--bind=127.0.0.1:{port or site.port(name)}",
        f"--workers={workers}",
        "--threads=8",
        "--timeout=600",
        "--keep-alive=60",
        "--no-control-socket",
        f"--access-logfile={site.log(f'{name}-access')}",
        f"--pythonpath={site.etc}",
        f"{launcher}:application",
        **env,
    )


def wait(cloud, name, url=None):
    client = Client(url or cloud.site.url(name))
    cloud.processes.until(name, lambda: client.request("GET", "/").status < 500)
