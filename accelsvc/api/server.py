"""Serves a WSGI application from threads of this process."""

import socket
import threading
from wsgiref.types import WSGIApplication

from cheroot import wsgi

# A bind may wait seconds for a place to be cleaned, and such binds must not use up the threads.
THREADS = 48


class Server:
    def __init__(self, app: WSGIApplication, host: str, port: int, shared_port: bool = False) -> None:
        """Raises OSError if it cannot listen."""
        self._server = wsgi.Server(
            (host, port), app, THREADS, request_queue_size=1024, timeout=60, reuse_port=shared_port
        )
        self._server.max_request_header_size = 128 * 1024  # Nova lists ARQs in the query when it deletes them
        self._server.keep_alive_conn_limit = 1000
        self._server.shutdown_timeout = 15
        self._server.prepare()
        self.port: int = self._server.bind_addr[1]

    def start(self) -> None:
        threading.Thread(target=self._server.serve, name="listener", daemon=True).start()

    def stop(self) -> None:
        """Requests in progress finish first."""
        self._server.stop()


def probe(host: str, port: int) -> None:
    """Workers share their port, so they would not notice another service's doing the same."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.create_server((host, port), family=family).close()
