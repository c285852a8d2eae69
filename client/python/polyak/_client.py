"""A libpolyak client, and the thread that makes every call on it.

Python runs signal handlers and raises KeyboardInterrupt in the main thread only, between any two bytecodes.
Work that runs as a job on another thread is therefore whole: Ctrl-C ends the wait at once, a SIGTERM handler
can save the averages in the middle of an update, and neither finds a call half done.
"""

import atexit
import multiprocessing
import multiprocessing.util
import os
import queue
import sys
import threading
from collections.abc import Callable
from ctypes import c_char_p
from typing import Any, Generic, NoReturn, TypeVar

from . import _native
from ._errors import Error, InvalidError
from ._native import lib

T = TypeVar("T")


class Sidecar:
    """A private daemon that ends with its run. Keywords are polyakd's flags, as in `max_memory="40G"`."""

    def __init__(self, **flags: object) -> None:
        self._flags = flags

    def __repr__(self) -> str:
        return f"Sidecar({', '.join(f'{key}={value!r}' for key, value in self._flags.items())})"

    def _command(self) -> list[bytes]:
        command = [os.environ.get("POLYAK_DAEMON") or str(_native.FOLDER / "polyakd-sidecar")]
        for key, given in self._flags.items():
            flag = "--" + key.replace("_", "-")
            for value in given if isinstance(given, list | tuple) else [given]:
                if value is not None and value is not False:
                    command.append(flag if value is True else f"{flag}={value}")
        return [_native.path(word) for word in command]


class Job(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._outcome: list[T] = []
        self._failure: BaseException | None = None
        self.done = threading.Event()
        #: Set with `done`, or earlier by work that lets its caller go on.
        self.released = threading.Event()

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            if work:
                self._outcome.append(work())
        except BaseException as failure:
            self._failure = failure
        del work
        self.done.set()
        self.released.set()

    def abandon(self) -> None:
        self._work = None

    def check(self) -> None:
        """Raises what the work raised, once."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def result(self) -> T:
        self.check()
        return self._outcome.pop()


class Client:
    def __init__(self, endpoint: str | Sidecar | None, timeout: float) -> None:
        options = _native.ClientOptions(timeout_ms=_native.milliseconds(timeout))
        if isinstance(endpoint, Sidecar):
            options.sidecar = _native.array(c_char_p, [*endpoint._command(), None])
        elif endpoint is not None:
            options.endpoint = _native.text(endpoint, "endpoint")
        self.handle = _native.new(lib.polyak_client_new, options)
        self.endpoint = os.fsdecode(lib.polyak_client_endpoint(self.handle) or b"")
        #: The last work on this client, before it is freed.
        self.finish: Callable[[], None] | None = None
        self._pid = os.getpid()
        self._closing: Job[None] | None = None
        self._freeing = threading.RLock()
        self._jobs: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="polyak", daemon=True)
        self._thread.start()
        _register(self)

    def __reduce__(self) -> NoReturn:
        raise InvalidError("a run or a connection cannot be copied or pickled; save run.state_dict() instead")

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def _serve(self) -> None:
        while self.handle:
            self._jobs.get().run()

    def check_usable(self) -> None:
        if self.forked:
            raise InvalidError(
                f"this was opened in process {self._pid} and cannot be used in its child {os.getpid()}; "
                "call polyak.connect there"
            )
        if self.closed:
            raise InvalidError("this run or connection is closed; attach or connect again")

    def submit(self, job: Job[T]) -> Job[T]:
        self.check_usable()
        self._jobs.put(job)
        return job

    def wait(self, job: Job[Any]) -> None:
        """Waits until the job releases its caller. If the wait is broken off, so is the job."""
        try:
            while not job.released.wait(1):
                if not self._thread.is_alive() and not job.released.is_set():
                    self.check_usable()
        except BaseException:
            if job is not self._closing:
                job.abandon()
            while self._thread.is_alive() and not job.released.is_set():
                with self._freeing:
                    if self.handle:
                        lib.polyak_interrupt(self.handle)
                job.released.wait(0.02)
            raise

    def call(self, work: Callable[[], T]) -> T:
        job = self.submit(Job(work))
        self.wait(job)
        return job.result()

    def _close(self) -> None:
        try:
            if self.finish:
                self.finish()
        finally:
            self.finish = None
            with self._freeing:
                handle, self.handle = self.handle, type(self.handle)()
            lib.polyak_client_free(handle)

    def close_later(self) -> None:
        """For the garbage collector, which may run on any thread and must not wait."""
        if not self.closed and not self.forked:
            self._closing = Job(self._close)
            self._jobs.put(self._closing)

    def close(self) -> None:
        self.close_later()
        if self._closing and not self.forked:
            self.wait(self._closing)
            _open_clients.discard(self)
            self._closing.check()


_open_clients: set[Client] = set()


def _close_all() -> None:
    for client in list(_open_clients):
        try:
            client.close()
        except Error as error:
            print(f"polyak: {error}", file=sys.stderr)


def _register(client: Client) -> None:
    _open_clients.difference_update([old for old in list(_open_clients) if old.forked or not old.handle])
    # A multiprocessing child leaves through os._exit, without running atexit.
    if not _open_clients and multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    _open_clients.add(client)


atexit.register(_close_all)
