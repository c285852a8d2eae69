"""A run's C handle, and how a model's weights get into it.

Methods run on the client's thread, except where they say otherwise.
"""

import collections
import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable
from ctypes import c_bool, c_int64, c_uint64, c_void_p
from typing import Any, TypeVar

from . import _arrays, _native
from ._arrays import Array
from ._client import Client, Job
from ._copies import Copy, DeviceCopy, HostCopy, Slot
from ._devices import Devices, settle
from ._errors import Error, MismatchError, NonFiniteError, warn
from ._meters import Recorder
from ._model import Model
from ._native import lib
from ._overlap import Overlap
from ._route import Route

T = TypeVar("T")
_RACE = "something other than the optimizer wrote to the weights during a copy"


def has_crashed() -> bool:
    """Whether the interpreter is ending because of an exception."""
    return getattr(sys, "last_value", None) is not None and not threading.main_thread().is_alive()


class Writer:
    def __init__(self, client: Client, model: Model, overlap: Overlap) -> None:
        self.client, self.model, self.overlap = client, model, overlap
        self.handle, self.name = c_void_p(), ""
        self.devices = Devices()
        self.recorder: Recorder | None = None
        self._sent = model.indices("average", "copy")
        self._once = model.indices("once")
        self._once_digests: list[int] = []
        # Until the first snapshot, the user may still load other weights into the model.
        self._once_is_final = not self._once
        self._slots: dict[int, Slot] = {}
        self._route: Route | None = None
        self._last: Job[None] | None = None
        self._warnings: collections.deque[str] = collections.deque(maxlen=100)

    def attach(self, options: _native.RunOptions) -> None:
        self.handle = _native.new(lib.polyak_attach, self.client.handle, options)
        self.name = lib.polyak_run_name(self.handle).decode()
        self.client.finish = self.free
        try:
            if slot := self._begin(_native.SEED):
                self._copy(slot, {}, None)
                lib.polyak_snapshot_commit(self.handle)
        finally:
            lib.polyak_snapshot_cancel(self.handle)
        self.client.finish = self._close

    def update(self, step: int) -> None:
        """On the trainer's thread."""
        self.client.check_usable()
        self.report()
        self._submit(step)

    def _submit(self, step: int) -> None:
        self.overlap.before_update()
        streams = self.devices.current_streams()
        job: Job[None] = Job(lambda: self.perform(lambda _: self._offer(step, streams, job)))
        try:
            self.client.perform(job)
        finally:
            # Also after Ctrl-C, which may come just as a late copy begins.
            previous = self._last
            if job.released.is_set and not job.failed:
                self._last = job
            for copy in self.overlap.copies:
                copy.release()
        if previous:
            previous.check()
        job.check()
        self.report()

    def wait(self) -> None:
        """On the trainer's thread: until the last copy is done."""
        self.client.check_usable()
        if self._last:
            self._last.done.wait()
        self.report()

    def report(self) -> None:
        """On the trainer's thread: raises and warns about what happened on the client's."""
        while self._warnings:
            warn(self._warnings.popleft())
        if self._last:
            self._last.check()

    def perform(self, work: Callable[[c_void_p], T]) -> T:
        """Runs `work` with the handle, and keeps what libpolyak then has to tell the user."""
        try:
            return work(self.handle)
        finally:
            if warning := _native.take_text(lib.polyak_run_take_warning(self.handle)):
                self._warnings.append(warning)

    def call(self, operation: Callable[..., T], *arguments: Any) -> T:
        """On any other thread: carries out one of `_operations`."""
        return self.client.call(lambda: self.perform(lambda _: operation(self, *arguments)))

    def _offer(self, step: int, streams: dict[Any, Any], job: Job[None]) -> None:
        try:
            if slot := self._begin(step):
                self._end(self._fill(slot, streams, job))
        finally:
            lib.polyak_snapshot_cancel(self.handle)

    def _begin(self, step: int) -> Slot | None:
        """Opens a snapshot, unless nothing is due or it is skipped."""
        if self._must_send_once() and step != _native.SEED and self._is_due(step):
            self.send_once()
            self._once_is_final = True
        memory, size = c_void_p(), c_uint64()
        lib.polyak_snapshot_begin(self.handle, step, ctypes.byref(memory), ctypes.byref(size))
        if not memory.value:
            return None
        if memory.value not in self._slots:
            self._slots[memory.value] = Slot(self.handle, memory.value, size.value, len(self.model.entries))
        return self._slots[memory.value]

    def _fill(self, slot: Slot, streams: dict[Any, Any], job: Job[None]) -> str:
        """Copies the weights, and gives what speaks against folding them, or ""."""
        if not self._copy(slot, streams, job):
            self.overlap.turn_off(_RACE)
            return f"{_RACE}; that snapshot was rejected, and copies block from now on"
        try:
            lib.polyak_snapshot_check(self.handle)
        except NonFiniteError as error:
            return str(error)
        return ""

    def _end(self, objection: str) -> None:
        if objection:
            lib.polyak_snapshot_reject(self.handle)
            self._warnings.append(objection)
        else:
            lib.polyak_snapshot_commit(self.handle)

    def _is_due(self, step: int) -> bool:
        due = c_bool()
        lib.polyak_run_is_due(self.handle, step, ctypes.byref(due))
        return due.value

    def _copy(self, slot: Slot, streams: dict[Any, Any], job: Job[None] | None) -> bool:
        """Fills the slot, and tells whether the weights stood still meanwhile."""
        live, outline = self.model.look()
        tensors = {index: _arrays.alias(live[index]) for index in self._sent}
        overlap, route = self.overlap if job else None, self._route
        if not route or not route.still_holds(outline, overlap):
            route = self._route = Route(self.model, tensors, outline, overlap)
        copies = self._plan(slot, tensors, route, streams)
        with contextlib.ExitStack() as stack:
            for copy in copies:
                stack.callback(copy.end)
            for copy in copies:
                copy.start()
            if job and route.overlaps:
                self.overlap.copies = copies
                job.released.set()
            results = [copy.finish() for copy in copies]
        if job and not route.overlaps:
            self.overlap.begin_probe([tensors[index] for index in route.candidates])
        return all(results)

    def _plan(
        self, slot: Slot, tensors: dict[int, Array], route: Route, streams: dict[Any, Any]
    ) -> list[Copy]:
        copies: list[Copy] = []
        for device, indices in route.groups.items():
            early, late = ({index: tensors[index] for index in group} for group in indices)
            if device is None:
                copies.insert(0, HostCopy(slot, early, late, route.late_spans))
            else:
                self.devices.pin(slot, device)
                copies.append(DeviceCopy(slot, early, late, *self.devices.streams(device, streams)))
        return copies

    def _must_send_once(self) -> bool:
        return not self._once_is_final or (bool(self._once) and lib.polyak_run_lacks_once(self.handle))

    def send_once(self) -> None:
        """Gives the daemon the frozen tensors, unless it has those that a snapshot has gone with."""
        if not self._must_send_once():
            return
        if self._once_is_final:
            self.check_once()
        live = self.model.lookup()
        settle(live[index] for index in self._once)
        tensors = {index: _arrays.plain(live[index]) for index in self._once}
        addresses = [
            _arrays.address(tensors[index]) if index in tensors else None for index in range(len(live))
        ]
        lib.polyak_run_send_once(self.handle, _native.array(c_void_p, addresses))
        self._once_digests = [_arrays.Spans([tensor]).digest() for tensor in tensors.values()]

    def check_once(self) -> None:
        """Holds the user to the promise of frozen="once"."""
        live = self.model.lookup() if self._once_digests else []
        settle(live)
        for index, digest in zip(self._once, self._once_digests, strict=False):
            values = _arrays.plain(live[index])
            if _arrays.Spans([values]).digest() == digest:
                continue
            if not self._once_is_final:
                self.send_once()
                return
            raise MismatchError(
                f"tensor {self.model.entries[index].name!r} has changed, though frozen='once' promised "
                "that it would not; attach with frozen='copy', or give it the role 'copy'"
            )

    def refresh_once(self) -> None:
        """Before a read: until the first snapshot, the frozen tensors follow the model."""
        if not self._once_is_final:
            self.check_once()

    def _close(self) -> None:
        try:
            self.end_run(finished=not has_crashed())
        finally:
            self.free()

    def end_run(self, finished: bool) -> None:
        """A run that is not finished is only flushed: a restarted trainer may go on, and watchers wait."""
        try:
            if self.recorder:
                self.recorder.settle()
            self.perform(lib.polyak_run_close if finished else lib.polyak_run_flush)
        except Error as error:
            raise self._naming_lost_steps(error) from None

    def _naming_lost_steps(self, error: Error) -> Error:
        first, last = c_int64(), c_int64()
        if not lib.polyak_run_unfolded(self.handle, ctypes.byref(first), ctypes.byref(last)):
            return error
        steps = f"step {last.value}" if first.value == last.value else f"steps {first.value} to {last.value}"
        return type(error)(f"{steps} of run {self.name!r} may be lost: {error}")

    def free(self) -> None:
        if self.recorder:
            self.recorder.stop()
        self._slots.clear()
        self.devices.unpin()
        lib.polyak_run_free(self.handle)
