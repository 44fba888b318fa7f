"""Receivers on loopback, for the real Apprise to send to."""

import email
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, ThreadingTCPServer

SECRET = "s3cr3t-of-the-hook"


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.received = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class Inbox(_Server):
    """Takes JSON by POST, and answers with `code`."""

    def __init__(self):
        super().__init__(_Post)
        self.url = f"json://{self.address}/{SECRET}"
        self.code, self._may_answer = 200, threading.Event()
        self._may_answer.set()

    def __exit__(self, *exc_info):
        self._may_answer.set()
        super().__exit__()

    @property
    def titles(self):
        return [message["title"] for message in self.received]

    def hang(self):
        """Returns a URL at which Apprise would wait for the answer for an hour."""
        self._may_answer.clear()
        return f"{self.url}?rto=3600"

    def take(self, message):
        self.received.append(message)
        self._may_answer.wait()


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.take(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        with suppress(OSError):
            self.send_response(self.server.code)
            self.end_headers()

    def log_message(self, *arguments):
        pass


class MailServer(_Server):
    def __init__(self):
        super().__init__(_Smtp)
        self.url = f"mailto://{self.address}?from=run@example.org&to=ada@example.org"


class _Smtp(StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                letter = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.received.append(email.message_from_bytes(letter))
            self.wfile.write(b"250 ok\r\n")
