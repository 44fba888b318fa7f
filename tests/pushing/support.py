"""A receiver on loopback that answers as a test tells it, and a reader of what it was sent."""

import struct
import threading
from dataclasses import dataclass, replace
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pyarrow as pa
from google.protobuf import descriptor_pb2, message_factory, text_format

from tests.server.fake_run import FULL
from trainmon.pushing.output import Pusher
from trainmon.pushing.sampler import INTERVAL_SECONDS

STALE = "stale"

# The specification's schema, for Google's own parser. A value is read as its bits.
_SCHEMA = """
name: "remote.proto" syntax: "proto3"
message_type { name: "WriteRequest"
  field { name: "timeseries" number: 1 label: LABEL_REPEATED type_name: "TimeSeries" } }
message_type { name: "TimeSeries"
  field { name: "labels" number: 1 label: LABEL_REPEATED type_name: "Label" }
  field { name: "samples" number: 2 label: LABEL_REPEATED type_name: "Sample" } }
message_type { name: "Label"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_STRING } }
message_type { name: "Sample"
  field { name: "bits" number: 1 type: TYPE_FIXED64 }
  field { name: "timestamp" number: 2 type: TYPE_INT64 } }
"""
_FILE = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
_WriteRequest = message_factory.GetMessages([_FILE])["WriteRequest"]


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float | str
    milliseconds: int


def decode(request):
    def value(bits):
        return (
            STALE if bits == 0x7FF0000000000002 else struct.unpack("d", struct.pack("Q", bits))[0]
        )

    return [
        Sample({x.name: x.value for x in series.labels}, value(sample.bits), sample.timestamp)
        for series in _WriteRequest.FromString(request).timeseries
        for sample in series.samples
    ]


def values(samples, metric, **labels):
    wanted = {"__name__": f"trainmon_{metric}", **labels}.items()
    return [sample.value for sample in samples if wanted <= sample.labels.items()]


@dataclass
class Post:
    path: str
    headers: Message
    body: bytes

    @property
    def samples(self):
        # A Snappy block starts with its full size, as a varint.
        digits = self.body[: next(i for i, byte in enumerate(self.body) if byte < 0x80) + 1]
        size = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(digits))
        return decode(pa.decompress(self.body, size, "snappy", asbytes=True))


class FakeReceiver(ThreadingHTTPServer):
    """Gives its `answers` in turn, and then 204. Each is a code, raw bytes or a function."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/api/v1/write"
        self.answers, self.posts, self.released = [], [], threading.Event()

    def steps(self):
        """The steps that each request has told of."""
        return [values(post.samples, "global_step") for post in self.posts]

    def hang(self, stream):
        self.released.wait()

    def trickle(self, stream):
        stream.write(b"HTTP/1.1 204 No Content\r\nX-Slow: ")
        while not self.released.wait(0.02):
            stream.write(b"z")
        stream.write(b"\r\n\r\n")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.posts.append(Post(self.path, self.headers, body))
        answer = self.server.answers.pop(0) if self.server.answers else 204
        if callable(answer):
            answer(self.wfile)
        else:
            self.wfile.write(response(answer) if isinstance(answer, int) else answer)

    do_GET = do_POST  # where a redirect that was followed would arrive


def response(code, body="", *headers):
    lines = [f"HTTP/1.1 {code} Whatever", f"Content-Length: {len(body.encode())}", *headers]
    return "\r\n".join([*lines, "", body]).encode()


def finish_requests():
    for thread in threading.enumerate():
        if thread.name == "trainmon-push":
            thread.join()


class Pushed:
    """A run that a test writes to its Pusher, heartbeat by heartbeat, on a clock of its own."""

    def __init__(self, url, status=FULL, **fields):
        self.status = replace(status, **fields)
        self._pusher = Pusher(url, lambda: self.status.timestamp_seconds)
        self._pusher.write([], self.status)

    def beat(self, seconds=INTERVAL_SECONDS, wait=True, **fields):
        moment = self.status.timestamp_seconds + seconds
        self.status = replace(self.status, timestamp_seconds=moment, **fields)
        self._pusher.write([], self.status)
        if wait:
            finish_requests()
        return self

    def end(self, reason="completed", **fields):
        return self.beat(phase="ended", stop_reason=reason, **fields)
