"""A JSON client on one kept-alive connection, light enough to benchmark with. One per thread."""

import http.client
import json
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tests.cloud.site import CloudError


class Reply(NamedTuple):
    status: int
    body: Any
    headers: http.client.HTTPMessage


class Client:
    def __init__(self, url, headers=(), timeout=120):
        parts = urlsplit(url)
        self._connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
        self._prefix = parts.path
        self.headers = {"Content-Type": "application/json", "Accept": "application/json", **dict(headers)}

    def request(self, method, path, body=None, headers=()):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        reused = self._connection.sock is not None
        try:
            self._connection.request(method, self._prefix + path, data, self.headers | dict(headers))
            response = self._connection.getresponse()
            text = response.read().decode()
        except OSError as error:
            self._connection.close()
            if reused and isinstance(error, ConnectionError):  # the server closed an idle connection
                return self.request(method, path, body, headers)
            raise
        is_json = text and response.headers.get_content_type() == "application/json"
        return Reply(response.status, json.loads(text) if is_json else text, response.headers)

    def ok(self, method, path, body=None, headers=()):
        """The body of a call that must succeed."""
        reply = self.request(method, path, body, headers)
        if reply.status >= 300:
            raise CloudError(f"{method} {self._prefix}{path}: {reply.status} {reply.body}")
        return reply.body

    def get(self, path):
        return self.ok("GET", path)

    def post(self, path, body=None):
        return self.ok("POST", path, body)

    def put(self, path, body=None):
        return self.ok("PUT", path, body)

    def delete(self, path):
        return self.ok("DELETE", path)
