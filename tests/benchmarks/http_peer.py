"""A minimal HTTP server and client, so that the path between them is what gets measured."""

import socket
import statistics
import sys
import time

PORT = 8000
MEBIBYTE = bytes(1024 * 1024)


def serve():
    """GET /N answers with N MiB."""
    listener = socket.create_server(("", PORT))
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while request := client.recv(4096):
                count = int(request.split()[1][1:])
                client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %09d\r\n\r\n" % (count << 20))
                for _ in range(count):
                    client.sendall(MEBIBYTE)


def fetch(port, mebibytes, repeat):
    """Prints the median seconds of requests on one connection."""
    buffer, seconds = bytearray(len(MEBIBYTE)), []
    with socket.create_connection(("127.0.0.1", port)) as server:
        for _ in range(repeat):
            began = time.perf_counter()
            server.sendall(b"GET /%d HTTP/1.1\r\nHost: bench\r\n\r\n" % mebibytes)
            missing = len(b"HTTP/1.1 200 OK\r\nContent-Length: 000000000\r\n\r\n") + (
                mebibytes << 20
            )
            while missing:
                received = server.recv_into(buffer)
                assert 0 < received <= missing
                missing -= received
            seconds.append(time.perf_counter() - began)
    print(statistics.median(seconds))


if __name__ == "__main__":
    fetch(*map(int, sys.argv[1:])) if sys.argv[1:] else serve()
