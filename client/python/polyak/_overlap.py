"""Whether the copy of the weights may run on during the next forward and backward pass.

That is safe if the optimizer is the only writer and waits for the copy first. Hooks can fail in silence, and
`.data` writes leave no trace, so it is not assumed: copies block until one full step has shown it by value.
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import _arrays, _shards
from ._arrays import Array
from ._copies import Copy, device_digest
from ._devices import streamed_device
from ._errors import InvalidError

# Where wrappers keep the real optimizer: Accelerate, Lightning and DeepSpeed; timm's Lookahead; SAM; ZeRO.
_INNER = ("optimizer", "_base_optimizer", "base_optimizer", "optim")


def _unwrap(optimizer: Any) -> Any:
    import torch

    for _ in range(8):
        inner = next((o for name in _INNER if hasattr(o := getattr(optimizer, name, None), "step")), None)
        if inner is None:
            break
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Optimizer) or not hasattr(
        optimizer, "_optimizer_step_pre_hooks"
    ):
        raise InvalidError(
            f"optimizer must be a torch optimizer or a list of them, not {type(optimizer).__name__}"
        )
    return optimizer


def stepped_memory(optimizer: Any) -> set[int]:
    """The addresses of the tensors that an optimizer writes."""
    from ._modules import has_storage

    tensors = (_shards.local(tensor) for group in optimizer.param_groups for tensor in group["params"])
    return {tensor.data_ptr() for tensor in tensors if has_storage(tensor)}


def digest(tensors: Sequence[Array]) -> object:
    devices = dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu)
    sums = [
        device_digest([tensor for tensor in tensors if tensor.device == device]).tolist()
        for device in devices
    ]
    return sums, _arrays.Spans([tensor for tensor in tensors if tensor.is_cpu]).digest()


class Overlap:
    """Off for good, probing, or on."""

    def __init__(self, optimizer: Any) -> None:
        given = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self._optimizers = [_unwrap(optimizer) for optimizer in given]
        self._hooks: list[Any] = []
        self._pid = os.getpid()
        self._probing = bool(given)
        self._probe: tuple[list[Array], object] | None = None
        self.on = False
        #: Gets the seconds that each fence held the trainer up.
        self.on_stall: Callable[[float], None] = lambda _: None
        self.reason = (
            "waiting for one full step to show that it is safe" if given else "attach was given no optimizer"
        )
        #: The copies that the next optimizer step must wait for.
        self.copies: Sequence[Copy] = ()

    def install(self) -> None:
        if self._optimizers:
            import torch

            hook = torch.compiler.disable(self._before_step)
            self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in self._optimizers]

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._probe = None

    def turn_off(self, reason: str) -> None:
        self.on, self._probing, self._probe, self.reason = False, False, None, reason

    def outline(self) -> object:
        """Equal as long as `candidates` would choose alike among the same tensors."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return self.on, self._probing, [list(map(id, group["params"])) for group in groups]

    def candidates(self, live: dict[int, Array]) -> dict[int, Array]:
        """Those of the tensors that could be copied late: the ones that the optimizers write."""
        if not self.on and not self._probing:
            return {}
        memory = set().union(*map(stepped_memory, self._optimizers))
        found = {
            index: tensor
            for index, tensor in live.items()
            if _arrays.is_torch(tensor)
            and (tensor.is_cpu or streamed_device(tensor))
            and tensor.data_ptr() in memory
        }
        if not found:
            self.turn_off("the optimizer holds none of the model's tensors that could be copied late")
        return found

    def begin_probe(self, tensors: list[Array]) -> None:
        if self._probing:
            self._probe = (tensors, digest(tensors))

    def forget_probe(self) -> None:
        """For when Polyak itself, or a load, is about to write to the model."""
        self._probe = None

    def _check_probe(self, reason_if_changed: str) -> bool:
        """Whether a probe is open, and its weights have stood still."""
        if (probe := self._probe) and digest(probe[0]) != probe[1]:
            self.turn_off(reason_if_changed)
        return self._probe is not None

    def before_update(self) -> None:
        # A probe that is still open saw no step. If the weights stood still, a GradScaler skipped it, or the
        # caller repeats its step for each micro-batch.
        self._check_probe("the weights changed, but the optimizer's step hook did not fire")

    def _fence(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child has the hook, but not the thread that would end the copy
        started = time.perf_counter()
        for copy in self.copies:
            copy.fence()
        self.on_stall(time.perf_counter() - started)
        self.copies = ()
        if self._check_probe(
            "something other than the optimizer writes to the weights between update and the next step"
        ):
            self.on, self._probing, self._probe = True, False, None
            self.reason = "a full step showed that only the optimizer writes to the weights"

    def _before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._fence()
            return None
        # The forward and backward pass are inside the closure, so the wait belongs after it.
        fenced = self._fenced(closure)
        return (
            ((args[0], fenced, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": fenced})
        )

    def _fenced(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def fenced(*args: Any, **kwargs: Any) -> Any:
            try:
                return closure(*args, **kwargs)
            finally:
                self._fence()

        return fenced
