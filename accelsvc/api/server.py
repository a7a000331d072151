"""Serves a WSGI application from threads of this process."""

import socket
import threading
from contextlib import suppress
from typing import Any, BinaryIO
from wsgiref.types import WSGIApplication

from cheroot import server, wsgi

from accelsvc.api import decoding
from accelsvc.model.errors import TooLarge

# A bind may wait seconds for a place to be cleaned, and such binds must not use up the threads.
THREADS = 48


class _Rationed:
    """The bytes of a chunked body. cheroot reads each chunk whole, whatever size the client claims for it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._left = stream, 8 * decoding.MAX_BODY  # with room for the framing of tiny chunks

    def read(self, size: int) -> bytes:
        return self._counted(self._stream.read(min(size, self._left)))

    def readline(self) -> bytes:
        return self._counted(self._stream.readline(self._left))

    def _counted(self, data: bytes) -> bytes:
        self._left -= len(data)
        if not self._left:
            raise TooLarge(decoding.TOO_LARGE)
        return data


class _Gateway(wsgi.Gateway_10):
    """Closes the connection after a body of unknown length, as cheroot would take its rest for the next request."""

    def __init__(self, request: Any) -> None:
        if request.chunked_read:
            request.rfile = server.ChunkedRFile(_Rationed(request.conn.rfile), 0)
        if request.chunked_read or not request.inheaders.get(b"Content-Length", b"0").isdigit():
            request.close_connection = True
        super().__init__(request)

    def respond(self) -> None:
        super().respond()
        # A client that is still sending would get a reset in place of the answer.
        with suppress(OSError, ValueError, TooLarge):
            while self.req.chunked_read and self.req.rfile.read(65536):
                pass


class Server:
    def __init__(self, app: WSGIApplication, host: str, port: int, shared_port: bool = False) -> None:
        """Raises OSError if it cannot listen."""
        self._server = wsgi.Server(
            (host, port), app, THREADS, request_queue_size=1024, timeout=60, reuse_port=shared_port
        )
        self._server.gateway = _Gateway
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
