"""The floor of the SDK's transfers: a loopback server that discards uploads and serves one file.

`python null_server.py FILE` prints its port, and runs until it is terminated.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_UPLOAD_REPLY = json.dumps([{"name": "null", "type": "file", "path": "/dev/null"}]).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    _buffer = memoryview(bytearray(1 << 20))

    def _discard_bytes(self, byte_count: int) -> None:
        while byte_count:
            if not (read_bytes := self.rfile.readinto(self._buffer[:byte_count])):
                raise ConnectionError(f"the body ended {byte_count} bytes early")
            byte_count -= read_bytes

    def _send_head(self, body_bytes: int) -> None:
        self.send_response_only(200)
        self.send_header("Content-Length", str(body_bytes))
        self.end_headers()

    def do_POST(self) -> None:
        if self.headers["Transfer-Encoding"] == "chunked":
            while chunk_bytes := int(self.rfile.readline(), 16):
                self._discard_bytes(chunk_bytes + len(b"\r\n"))
            self.rfile.readline()
        else:
            self._discard_bytes(int(self.headers["Content-Length"]))
        self._send_head(len(_UPLOAD_REPLY))
        self.wfile.write(_UPLOAD_REPLY)

    def do_GET(self) -> None:
        with open(sys.argv[1], "rb") as file:
            self._send_head(os.fstat(file.fileno()).st_size)
            self.connection.sendfile(file)


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
