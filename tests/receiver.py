"""A webhook receiver on loopback, which checks each delivery with the official package."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

SECRET = "whsec_" + "c2VjcmV0" * 4


class Receiver(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.status, self.taken, self.refused = 204, [], []
        self.settings = {"webhook_url": f"http://127.0.0.1:{self.server_port}/hook/", "webhook_secret": SECRET}
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(length := int(self.headers["content-length"]))
        if len(body) < length:  # its sender was killed
            return
        change = Webhook(SECRET).verify(body, dict(self.headers))
        assert (change["id"], self.path) == (self.headers["webhook-id"], "/hook/")
        status = self.server.status
        (self.server.taken if status < 300 else self.server.refused).append(change)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass
