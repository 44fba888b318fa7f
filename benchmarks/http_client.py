"""Fetches a URL until its standard input closes, then prints the seconds of each answer."""

import argparse
import os
import sys
import threading
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit


def fetch(options: argparse.Namespace, seconds: list[float], stop: threading.Event) -> None:
    url = urlsplit(options.url)
    connection = HTTPConnection(url.netloc, timeout=30)
    headers = {"Authorization": f"Bearer {os.environ['TRAINMON_TOKEN']}"}
    while not stop.wait(options.pause):
        began = time.perf_counter()
        connection.request("POST" if options.post else "GET", url.path, headers=headers)
        connection.getresponse().read()
        seconds.append(time.perf_counter() - began)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--pause", type=float, default=1.0)
    parser.add_argument("--post", action="store_true")
    options, seconds, stop = parser.parse_args(), [], threading.Event()
    threads = [
        threading.Thread(target=fetch, args=(options, seconds, stop))
        for _ in range(options.clients)
    ]
    for thread in threads:
        thread.start()
    print("ready", flush=True)
    sys.stdin.read()
    stop.set()
    for thread in threads:
        thread.join()
    print(*seconds)
