"""The other processes of the read benchmarks. Run as a script, so that torch is not imported."""

import contextlib
import json
import select
import subprocess
import sys
import time

import zmq

CHUNK_BYTES = 1 << 20


@contextlib.contextmanager
def _started(role, argument):
    command = [sys.executable, __file__, role, str(argument)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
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


def _echo(_):
    socket = zmq.Context().socket(zmq.PAIR)
    print(socket.bind_to_random_port("tcp://127.0.0.1"), flush=True)
    while True:
        socket.send(socket.recv())


@contextlib.contextmanager
def _connected(port):
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.rcvtimeo, socket.linger = 60_000, 0
        socket.connect(f"tcp://127.0.0.1:{port}")
        yield socket


@contextlib.contextmanager
def bare_stream(size):
    """Gives a function that fills a buffer with `size` bytes from another process."""
    with _started("send", size) as (_, port), _connected(port) as socket:

        def receive(buffer):
            socket.send(b"go")
            for offset in range(0, size, CHUNK_BYTES):
                socket.recv_into(memoryview(buffer)[offset : offset + CHUNK_BYTES])
            return buffer

        yield receive


def _poll(endpoints):
    import polyak

    endpoint, port = endpoints.rsplit(" ", 1)
    with polyak.connect(endpoint) as connection, _connected(port) as socket:
        calls = {"status": connection.status, "echo": lambda: (socket.send(b"?"), socket.recv())}
        samples = {name: [] for name in calls}
        for call in calls.values():
            call()
        print("ready", flush=True)
        while not samples["status"] or not select.select([sys.stdin], [], [], 0)[0]:
            for name, call in calls.items():
                time.sleep(0.002)
                started = time.perf_counter()
                call()
                samples[name].append((time.perf_counter() - started) * 1000)
    print(json.dumps(samples))


def round_trips_ms(endpoint, during):
    """What another process sees while `during` runs: each "status", and by turns each "echo" from a bare
    ZeroMQ server, which shows how long this machine keeps any process waiting for a CPU."""
    with _started("echo", "") as (_, port), _started("poll", f"{endpoint} {port}") as (process, _):
        during()
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())


if __name__ == "__main__":
    {"send": _send, "echo": _echo, "poll": _poll}[sys.argv[1]](sys.argv[2])
