"""Fetches a URL until its standard input closes, then prints when each answer came and how soon."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlsplit


class Answer(NamedTuple):
    at: float  # on `time.monotonic`, which all processes share
    seconds: float
    code: int


@contextlib.contextmanager
def fetching(url: str, token: str | None, *options: str) -> Iterator[list[Answer]]:
    """Runs this file as another process while entered. The list then holds the answers."""
    command = [sys.executable, __file__, url, *options]
    environment = os.environ | {"TRAINMON_TOKEN": token or ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        process.stdout.readline()
        answers: list[Answer] = []
        yield answers
        printed = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(f"a client of {url} failed, so the load was not what it should be")
    answers += map(Answer._make, json.loads(printed))


def fetch(options: argparse.Namespace, stop: threading.Event) -> list[Answer]:
    url, answers = urlsplit(options.url), []
    connection = HTTPConnection(url.netloc, timeout=60)
    headers = {"Authorization": f"Bearer {os.environ['TRAINMON_TOKEN']}"}
    if options.prometheus:
        headers["User-Agent"] = "Prometheus/2.42.0"
    while not stop.wait(options.pause):
        began = time.monotonic()
        connection.request("POST" if options.post else "GET", url.path, headers=headers)
        response = connection.getresponse()
        response.read()
        answers.append(Answer(now := time.monotonic(), now - began, response.status))
        if options.reconnect:
            connection.close()
    return answers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--pause", type=float, default=1.0)
    parser.add_argument("--post", action="store_true")
    parser.add_argument("--prometheus", action="store_true", help="with its User-Agent")
    parser.add_argument("--reconnect", action="store_true", help="for each request, as curl does")
    options, stop = parser.parse_args(), threading.Event()
    with ThreadPoolExecutor(options.clients) as pool:
        clients = [pool.submit(fetch, options, stop) for _ in range(options.clients)]
        try:
            print("ready", flush=True)
            sys.stdin.read()
        finally:
            stop.set()
    print(json.dumps([answer for client in clients for answer in client.result()]))
