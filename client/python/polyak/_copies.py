"""Copying one snapshot into a slot, from the host and from each accelerator.

A copy has early tensors, which are safe before `update` returns, and late ones, which are safe before the
next optimizer step writes. Host and device copies go through the same stages, so `update` and the fence treat
them alike:

    start()     client's thread, while the trainer waits
    release()   trainer's thread, as `update` returns
    finish()    client's thread; tells whether the late tensors stayed still
    fence()     trainer's thread, before the optimizer writes
"""

from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any, Protocol

from . import _arrays
from ._arrays import Array
from ._client import Latch
from ._native import lib


class Slot:
    """The memory of the open snapshot."""

    def __init__(self, run: c_void_p, memory: int, size: int, tensor_count: int) -> None:
        self._run, self.memory, self.size, self._count = run, memory, size, tensor_count
        self._views: dict[int, Array] = {}

    def view(self, index: int, like: Array) -> Array:
        if index not in self._views or _arrays.is_torch(self._views[index]) != _arrays.is_torch(like):
            self._views[index] = _arrays.view(
                self.memory + lib.polyak_snapshot_offset(self._run, index), like
            )
        return self._views[index]

    def _addresses(self, tensors: dict[int, Array]) -> Any:
        addresses = (c_void_p * self._count)()
        for index, tensor in tensors.items():
            addresses[index] = _arrays.address(tensor)
        return addresses

    def fill(self, tensors: dict[int, Array]) -> None:
        """Copies plain tensors, and checks them for NaN. The slot's own views are only checked."""
        if tensors:
            lib.polyak_snapshot_fill(self._run, self._addresses(tensors))

    def matches(self, tensors: dict[int, Array]) -> bool:
        return bool(lib.polyak_snapshot_matches(self._run, self._addresses(tensors)))


class Copy(Protocol):
    def start(self) -> None: ...
    def release(self) -> None: ...
    def finish(self) -> bool: ...
    def fence(self) -> None: ...
    def end(self) -> None:
        """Makes sure that nothing still writes to the slot, and lets go of the tensors."""


def _counters(tensors: Sequence[Array]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _as_integers(tensor: Array) -> Array:
    """The same bits, so that NaN equals NaN and sums are exact."""
    import torch

    tensor = tensor.resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[real.itemsize])


class HostCopy:
    """Three checks find a write that races with the late copy: torch's version counters; a sample of the
    values from before `update` returned, since `.data` writes leave the counters alone; and a second read of
    every value, which shows that the slot holds what the model held at one instant."""

    def __init__(
        self, slot: Slot, early: dict[int, Array], late: dict[int, Array], late_spans: _arrays.Spans
    ) -> None:
        self._slot, self._early, self._late, self._spans = slot, early, late, late_spans
        self._finished = Latch()

    def _copy(self, tensors: dict[int, Array]) -> None:
        sources = dict(tensors)
        for index, tensor in tensors.items():
            if not _arrays.is_plain(tensor):
                sources[index] = self._slot.view(index, tensor)
                _arrays.write(sources[index], tensor)
        self._slot.fill(sources)

    def _marks(self) -> object:
        return _counters(list(self._late.values())), self._spans.digest(sampled=True)

    def _matches(self) -> bool:
        plain = {index: tensor for index, tensor in self._late.items() if _arrays.is_plain(tensor)}
        strided = (
            (self._slot.view(index, tensor), tensor)
            for index, tensor in self._late.items()
            if index not in plain
        )
        return self._slot.matches(plain) and all(_as_integers(a).equal(_as_integers(b)) for a, b in strided)

    def start(self) -> None:
        self._copy(self._early)
        self._before = self._marks()

    def release(self) -> None:
        pass

    def finish(self) -> bool:
        self._copy(self._late)
        return not self._late or (self._matches() and self._marks() == self._before)

    def fence(self) -> None:
        if self._late:
            self._finished.wait()

    def end(self) -> None:
        self._finished.set()
        self._early, self._late, self._spans = {}, {}, _arrays.Spans([])


def device_digest(tensors: Sequence[Array]) -> Array:
    """A checksum of each tensor, left on their device. Summing in the tensor's own width needs no cast; but
    it wraps, and to the same value for most fills of a large tensor, so the maximum goes with it."""
    import torch

    parts = [(bits.sum(dtype=bits.dtype), bits.amax()) for bits in map(_as_integers, tensors)]
    return torch.stack([part for pair in parts for part in pair])


class DeviceCopy:
    """Copies on a side stream, into a pinned slot. The host never waits for it: the trainer's stream does, by
    events. Checksums from before and after the late copy find a write that raced with it."""

    def __init__(
        self, slot: Slot, early: dict[int, Array], late: dict[int, Array], trainer: Any, side: Any
    ) -> None:
        import torch

        self._slot, self._early, self._late = slot, early, late
        self._device = next(iter((early | late).values())).device
        self._api = torch.get_device_module(self._device)
        self._trainer, self._side = trainer, side
        self._early_done, self._late_done = self._event(), self._event()
        self._unchanged: Array = None

    def _event(self) -> Any:
        # A wait on CUDA's default kind spins on a core.
        return self._api.Event(blocking=True) if self._device.type == "cuda" else self._api.Event()

    def _on_side_stream(self) -> Any:
        # Leaving a stream selects the thread's earlier device, which would open a context on GPU 0.
        self._api.set_device(self._device)
        return self._api.stream(self._side)

    def _enqueue(self, tensors: dict[int, Array]) -> None:
        for index, tensor in tensors.items():
            self._slot.view(index, tensor).copy_(tensor, non_blocking=True)

    def start(self) -> None:
        late = list(self._late.values())
        with self._on_side_stream():
            self._side.wait_stream(self._trainer)
            self._enqueue(self._early)
            before = device_digest(late) if late else None
            self._early_done.record(self._side)
            self._enqueue(self._late)
            self._unchanged = (device_digest(late) == before).all() if late else None
            self._late_done.record(self._side)

    def release(self) -> None:
        self._early_done.wait(self._api.current_stream(self._device))

    def finish(self) -> bool:
        self._late_done.synchronize()
        self._slot.fill({index: self._slot.view(index, t) for index, t in (self._early | self._late).items()})
        # On the side stream, since reading a value waits for all the work on the current one.
        with self._on_side_stream():
            return self._unchanged is None or bool(self._unchanged)

    def fence(self) -> None:
        self._late_done.wait(self._api.current_stream(self._device))

    def end(self) -> None:
        done = self._event()
        done.record(self._side)
        done.synchronize()
        self._early, self._late, self._unchanged = {}, {}, None
