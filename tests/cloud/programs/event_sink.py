"""event_sink.py PORT: stands where Nova would, accepts every external event at once and prints it."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Sink(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # one packet a reply

    def do_GET(self):
        if self.path.rstrip("/") not in ("", "/v2.1"):
            # Not 404, which would say that a server is gone.
            self.reply(503, {"computeFault": {"code": 503, "message": "only events are served here"}})
            return
        links = [{"rel": "self", "href": f"http://{self.headers['Host']}/v2.1/"}]
        version = {
            "id": "v2.1",
            "status": "CURRENT",
            "min_version": "2.1",
            "version": "2.100",
            "links": links,
        }
        self.reply(200, {"version": version})

    def do_POST(self):
        events = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["events"]
        print(json.dumps(events), flush=True)
        self.reply(200, {"events": [event | {"code": 200} for event in events]})

    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Sink).serve_forever()
