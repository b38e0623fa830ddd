"""A counter: POST adds the body to the total, and GET returns the total."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

TOTAL_PATH = Path("total")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = TOTAL_PATH.read_bytes()
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        increment = int(self.rfile.read(int(self.headers["Content-Length"])))
        TOTAL_PATH.write_text(str(int(TOTAL_PATH.read_text()) + increment))
        self.do_GET()


TOTAL_PATH.write_text("0")
HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
