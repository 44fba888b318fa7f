"""A server that does next to nothing. It gives one answer for each byte on its standard input.

Usage: python benchmarks/idle_server.py CLIENTS   (it ends when that many have come and gone)
"""

import os
import socket
import sys

BODY = b"# about as long as a scrape\n" * 400
ANSWER = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(BODY), BODY)

if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        clients = [listener.accept()[0] for _ in range(int(sys.argv[1]))]
    while clients:
        if (client := clients.pop(0)).recv(2**16):
            os.read(sys.stdin.fileno(), 1)
            client.sendall(ANSWER)
            clients.append(client)
