"""The other processes of the read benchmarks. Run as a script, so that torch is not imported."""

import contextlib
import select
import sys
import time

import zmq

from daemons import python

CHUNK_BYTES = 1 << 20


@contextlib.contextmanager
def _started(role, argument):
    process = python(
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", __file__, role, argument
    )
    try:
        yield process, process.stdout.readline().strip()
    finally:
        process.kill()
        process.communicate()


def _send(size):
    socket = zmq.Context().socket(zmq.PAIR)
    port = socket.bind_to_random_port("tcp://127.0.0.1")
    values = memoryview(b"\1" * int(size))
    print(port, flush=True)
    while socket.recv():
        for offset in range(0, len(values), CHUNK_BYTES):
            socket.send(values[offset : offset + CHUNK_BYTES], copy=False)


@contextlib.contextmanager
def bare_stream(size):
    """Gives a function that has another process send `size` bytes, into memory that is touched already."""
    target = memoryview(bytearray(size))
    with _started("send", size) as (_, port), zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.rcvtimeo = 60_000
        socket.connect(f"tcp://127.0.0.1:{port}")

        def receive():
            socket.send(b"go")
            for offset in range(0, size, CHUNK_BYTES):
                socket.recv_into(target[offset : offset + CHUNK_BYTES])

        yield receive


def _poll(endpoint):
    import polyak

    samples = []
    with polyak.connect(endpoint) as connection:
        connection.status()
        print("ready", flush=True)
        while not samples or not select.select([sys.stdin], [], [], 0.005)[0]:
            started = time.perf_counter()
            connection.status()
            samples.append(time.perf_counter() - started)
    print(*samples)


def status_seconds(endpoint, during):
    """How long each `status` took that another process asked for, 5 ms apart, while `during` ran."""
    with _started("poll", endpoint) as (process, _):
        during()
        print(file=process.stdin, flush=True)
        return [float(word) for word in process.stdout.readline().split()]


if __name__ == "__main__":
    {"send": _send, "poll": _poll}[sys.argv[2]](sys.argv[3])
