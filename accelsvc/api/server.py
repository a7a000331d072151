"""Serves a WSGI application from threads of this process, for accelsvc-standalone and for tests.

It is meant for loopback: each slow client holds a thread. accelsvc-api uses `workers.py` instead.
"""

import threading
from wsgiref.types import WSGIApplication

from cheroot import wsgi

from accelsvc.api import decoding

THREADS = 48


class Server:
    def __init__(self, app: WSGIApplication, host: str, port: int) -> None:
        """Raises OSError if it cannot listen."""
        self._server = wsgi.Server((host, port), app, THREADS, request_queue_size=1024, timeout=60, shutdown_timeout=15)
        self._server.max_request_header_size = decoding.MAX_HEADERS
        # Above the application's limit, so that its own answer is the usual one.
        self._server.max_request_body_size = 8 * decoding.MAX_BODY
        self._server.keep_alive_conn_limit = 1000
        self._server.prepare()
        self.port: int = self._server.bind_addr[1]

    def start(self) -> None:
        threading.Thread(target=self._server.serve, name="listener", daemon=True).start()

    def stop(self) -> None:
        """Requests in progress finish first."""
        self._server.stop()
