"""What the fault tests share: a job whose weights follow from its step, and ways to break things."""

import contextlib
import os
import random
import socket
import subprocess
import threading

import numpy as np

import polyak

KILLS = int(os.environ.get("POLYAK_KILLS", 25))
RULES = {
    "ema": polyak.EMA(0.99, init="attach"),
    "swa": polyak.SWA(start=3, every=2),
    "power": polyak.PowerEMA(sigma_rel=0.1, dtype="float64"),
    "latest": polyak.Latest(),
}
MEAN = {"swa": polyak.SWA()}


def seeded():
    seed = int(os.environ.get("POLYAK_TEST_SEED", 1))
    print(f"POLYAK_TEST_SEED={seed}")
    return random.Random(seed)


class Weights(dict):
    """A model in which each step has values of its own, so that a fold too many or too few shows."""

    def __init__(self, size=400_000):
        self._pattern = np.random.default_rng(0).standard_normal(size, np.float32)
        super().__init__(w=self._pattern.copy(), step=np.zeros(1, np.int64))

    def at(self, step):
        return self._pattern * np.float32(1 + step * 37 % 101)

    def offer(self, run, *steps):
        for step in steps:
            self["w"][:], self["step"][:] = self.at(step), step
            run.update(step)

    def check(self, latest):
        assert latest.tensors["step"][0] == latest.step
        assert np.array_equal(latest.tensors["w"], self.at(latest.step))


def bits(run):
    """Every average's clock and exact state."""
    about = run.status()["averages"]
    return {
        name: (about[name]["step"], about[name]["folds"], [value.tobytes() for value in tensors.values()])
        for name, tensors in run.state_dict()["averages"].items()
    }


def unbroken(last_step, size=400_000, take_step=Weights.offer):
    model = Weights(size)
    with polyak.attach(model, RULES) as run:
        for step in range(1, last_step + 1):
            take_step(model, run, step)
        return bits(run)


def assert_same_bits(actual, expected):
    """Names the averages that differ, without having pytest compare megabytes."""
    assert {name: each[:2] for name, each in actual.items()} == {n: e[:2] for n, e in expected.items()}
    assert [name for name in expected if actual[name] != expected[name]] == []


class Counter(dict):
    """A model whose one value is its step."""

    def __init__(self):
        super().__init__(w=np.zeros(1))

    def offer(self, run, *steps):
        for step in steps:
            self["w"][:] = step
            run.update(step)


def mean_of(run):
    return run.fetch("swa").tensors["w"].item()


def restart(daemon):
    daemon.kill()
    daemon.start()


# While the file $FAULTS/unreadable exists, slots are mapped so that any pass crashes before it has folded
# anything. The file $FAULTS/fatal kills the next daemon that maps slots, which is in the middle of an attach.
SLOT_FAULTS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
void *mmap64(void *at, size_t bytes, int access_mode, int flags, int fd, off64_t offset) {
    char path[300], name[300] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    if (readlink(path, name, sizeof name - 1) > 0 && strstr(name, "polyak-slots")) {
        snprintf(path, sizeof path, "%s/fatal", getenv("FAULTS"));
        if (unlink(path) == 0)
            raise(SIGKILL);
        snprintf(path, sizeof path, "%s/unreadable", getenv("FAULTS"));
        if (access(path, F_OK) == 0 && setrlimit(RLIMIT_CORE, &(struct rlimit){0}) == 0)
            access_mode = PROT_NONE;
    }
    return ((__typeof__(mmap64) *)dlsym(RTLD_NEXT, "mmap64"))(at, bytes, access_mode, flags, fd, offset);
}
"""


def slot_faults(folder):
    """The environment for a daemon with SLOT_FAULTS."""
    shim = folder / "slot_faults.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim, "-ldl"]
    subprocess.run(command, input=SLOT_FAULTS.encode(), check=True)
    sanitizer = os.environ.get("TSAN_OPTIONS", "") + " handle_segv=0"
    return {"LD_PRELOAD": str(shim), "FAULTS": str(folder), "TSAN_OPTIONS": sanitizer}


class Proxy:
    """Stands between clients and a daemon's loopback port, and cuts their connections when told."""

    def __init__(self, endpoint):
        self._target = ("127.0.0.1", int(endpoint.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts, self.refuses = 0, False
        self._left, self._marker, self._sockets = {}, None, []
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self._shut(self._sockets)
        for thread in self._threads:
            thread.join()
        for each in [self._listener, *self._sockets]:
            each.close()

    def cut_after(self, count, direction):
        """Once, when `count` more bytes have gone "up" to the daemon or "down" from it."""
        self._left[direction] = count

    def cut_answer_to(self, marker):
        """Once, when the daemon answers a request that contains `marker`."""
        self._marker = marker

    def cut_off(self):
        """Now, and for as long as `refuses` stays set."""
        self.refuses = True
        self._shut(self._sockets)

    @staticmethod
    def _shut(sockets):
        for each in list(sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._join(self._listener.accept()[0])

    def _join(self, client):
        server = socket.socket()
        self._sockets += [client, server]
        if self.refuses or server.connect_ex(self._target):
            self._shut([client])
            return
        for source, sink, direction in ((client, server, "up"), (server, client, "down")):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._threads.append(threading.Thread(target=self._pump, args=(source, sink, direction)))
            self._threads[-1].start()

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if direction == "up" and self._marker and self._marker in data:
                    self._marker, self._left["down"] = None, 0
                if len(data) > self._left.get(direction, len(data)):
                    self.cuts += 1
                    sink.sendall(data[: self._left.pop(direction)])
                    break
                if direction in self._left:
                    self._left[direction] -= len(data)
                sink.sendall(data)
        self._shut([source, sink])
