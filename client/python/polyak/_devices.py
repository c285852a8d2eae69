"""The accelerators that a run's tensors are on: their streams, and the pinning of slots."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

from ._arrays import Array, is_torch
from ._copies import Slot

#: Tensors on any other accelerator are copied with a plain, blocking `copy_`.
STREAMED_TYPES = ("cuda",)
_PORTABLE = 1  # cudaHostRegisterPortable


def streamed_device(array: Array) -> Any:
    """The tensor's device if it is copied on a stream, else None."""
    if not is_torch(array):
        return None
    # `device.type` builds a string each time, which costs more than all the rest.
    return array.device if ("cpu" if array.is_cpu else array.device.type) in STREAMED_TYPES else None


def _api(device: Any) -> Any:
    return sys.modules["torch"].get_device_module(device)


def settle(tensors: Iterable[Array]) -> None:
    """For reading them on a thread that does not know which stream wrote them."""
    for device in set(map(streamed_device, tensors)) - {None}:
        _api(device).synchronize(device)


def _cuda_call(device: Any, name: str, *arguments: int) -> bool:
    """CUDA remembers a failure for the thread, and would report it at the next kernel; so use another one."""
    import torch

    codes: list[int] = []

    def call() -> None:
        torch.cuda.set_device(device)
        codes.append(int(getattr(torch.cuda.cudart(), name)(*arguments)))

    thread = threading.Thread(target=call)
    try:
        thread.start()
        thread.join()
    except RuntimeError:  # no new threads while the interpreter exits
        return False
    return codes == [0]


class Devices:
    def __init__(self) -> None:
        self._sides: dict[Any, Any] = {}
        # By a slot's address: the device that pinned it, or None if that failed.
        self._pins: dict[int, Any] = {}

    def current_streams(self) -> dict[Any, Any]:
        """On the trainer's thread, since the current stream is the thread's."""
        return {device: _api(device).current_stream(device) for device in list(self._sides)}

    def streams(self, device: Any, current: dict[Any, Any]) -> tuple[Any, Any]:
        """The trainer's stream and the side stream."""
        api = _api(device)
        if device not in self._sides:
            self._sides[device] = api.Stream(device) if device.type != "cpu" else api.Stream()
        if device not in current:
            # The first snapshot from this device: which stream wrote it is unknown, so wait for them all.
            api.synchronize(device)
        return current.get(device, self._sides[device]), self._sides[device]

    def pin(self, slot: Slot, device: Any) -> None:
        """Best effort: without it the copy is right, but slower and not overlapped."""
        if slot.memory not in self._pins and device.type == "cuda":
            pinned = _cuda_call(device, "cudaHostRegister", slot.memory, slot.size, _PORTABLE)
            self._pins[slot.memory] = device if pinned else None

    @property
    def pinned(self) -> bool | None:
        return all(device is not None for device in self._pins.values()) if self._pins else None

    def unpin(self) -> None:
        while self._pins:
            memory, device = self._pins.popitem()
            if device is not None:
                _cuda_call(device, "cudaHostUnregister", memory)
