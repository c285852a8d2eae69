"""The trainer's side: `attach` and `Run`."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from ctypes import c_char_p
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from . import _native, _states, _versions
from ._client import Client, Sidecar
from ._errors import Error, InvalidError, NoValueError, warn
from ._meters import Recorder
from ._model import Model, Policy
from ._native import lib
from ._overlap import Overlap
from ._rules import Rule, rule_text
from ._run_meters import RunMeters
from ._swap import Swap
from ._versions import Version
from ._writer import Writer

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Path = str | os.PathLike[str]


def _average(name: object) -> bytes:
    return _native.text(name, "an average's name")


def _end(writer: Writer) -> None:
    writer.overlap.remove()
    writer.client.close_later()


class Run(RunMeters):
    """One training job's averages and meters. Made by `attach`. Every read flushes first."""

    def __init__(self, writer: Writer, name: str) -> None:
        self._writer, self._client, self._model = writer, writer.client, writer.model
        self._name = name
        self._swap = Swap(writer.model)
        self._recorder = writer.recorder = Recorder(writer.handle)
        writer.overlap.on_stall = self._recorder.add_stall
        self._warned_empty: set[str] = set()
        weakref.finalize(self, _end, writer).atexit = False

    @property
    def name(self) -> str:
        return self._name

    @property
    def endpoint(self) -> str:
        """Where evaluators on this host can connect."""
        return self._client.endpoint

    def __repr__(self) -> str:
        return f"<polyak.Run {self.name!r} at {self.endpoint}>"

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except Error as error:
            if kind is None:
                raise
            warn(f"closing run {self.name!r} failed too: {error}")

    def _call(self, work: Callable[[Any], T]) -> T:
        """Runs `work` with the C handle, on the client's thread."""
        self._writer.wait()
        self._recorder.settle()
        result = self._client.call(lambda: self._writer.perform(work))
        self._recorder.print_reports()
        self._writer.report()
        return result

    # Offering weights

    def update(self, step: int | None = None) -> None:
        """Offers the weights after optimizer step `step`; by default the previous one plus 1."""
        self._swap.check_not_applied("update")
        started = time.perf_counter()
        self._writer.update(_native.NEXT_STEP if step is None else _native.step(step))
        self._recorder.add_stall(time.perf_counter() - started)

    def wait(self) -> None:
        """Returns when the last update's copy is done, so that the weights may be written by any means."""
        self._writer.wait()
        self._writer.overlap.forget_probe()

    def flush(self) -> None:
        """Returns when all that was offered is folded in."""
        self._call(lib.polyak_run_flush)

    def reset(self, average: str | None = None, keep: bool = False) -> None:
        """Restarts one average's clock, or all. With `keep`, the present value counts as the first sample."""
        self._call(
            lambda run: lib.polyak_run_reset(run, None if average is None else _average(average), keep)
        )

    def status(self) -> dict[str, Any]:
        """The last folded `step`; `skipped`, `rejected` and `lost` snapshots; `overlap`; and more."""
        status = self._call(lambda run: _native.call_for_json(lib.polyak_run_status, run))
        overlap = self._writer.overlap
        status["overlap"] = {"mode": "overlap" if overlap.on else "blocking", "reason": overlap.reason}
        status["pinned"] = self._writer.devices.pinned
        return status

    def close(self) -> None:
        """Restores the live weights, flushes, lets watchers have the final version, and ends a private
        daemon."""
        if self._client.forked:
            return
        self.restore()
        self._writer.overlap.remove()
        self._client.close()
        self._writer.report()

    # Reading averages

    def _with_version(self, average: str, dtype: object, use: Callable[[Any], T]) -> T:
        arguments = (self.name.encode(), _average(average), _versions.fetch_options(dtype))

        def work(run: Any) -> T:
            self._writer.refresh_once()
            lib.polyak_run_flush(run)
            with _versions.opened(lib.polyak_fetch, self._client.handle, *arguments) as version:
                return use(version)

        return self._call(work)

    def fetch(self, average: str, dtype: object = None) -> Version:
        """The average in the model's dtypes, or with the floats as `dtype`."""
        return self._with_version(
            average, dtype, lambda version: _versions.read(version, self._model.is_torch)
        )

    def export(self, average: str, path: Path, dtype: object = None) -> None:
        """Writes the average to a safetensors file, atomically."""
        self._call(lambda _: self._writer.check_once())
        self._with_version(
            average, dtype, lambda version: lib.polyak_version_export(version, _native.path(path))
        )

    def load_into(self, model: Any, average: str) -> int:
        """Copies the average into a model for good, and returns its step."""
        self._swap.check_free_to_load(model)
        self.wait()

        def fetch(dtype: str | None, as_torch: bool) -> Version:
            return self._with_version(average, dtype, lambda version: _versions.read(version, as_torch))

        return _versions.load_into(model, fetch)

    # Swapping

    def _apply(self, average: str, nested: bool) -> int | None:
        try:
            version = self._with_version(
                average, None, lambda v: _versions.read(v, self._model.is_torch, False)
            )
        except NoValueError as error:
            if self.status()["state"] == "loading":
                raise
            self._swap.apply_live(nested)
            if average not in self._warned_empty:
                self._warned_empty.add(average)
                warn(f"{error}; the model keeps its live weights")
            return None
        self._swap.apply(version.tensors, nested)
        return version.step

    def apply(self, average: str) -> int | None:
        """Puts the average into the model until `restore`. Returns its step, or None if it has no value
        yet."""
        return self._apply(average, nested=False)

    def restore(self) -> None:
        """Puts the live weights back exactly. Does nothing if no average is applied."""
        self._swap.unwind(0)

    @contextlib.contextmanager
    def applied(self, average: str) -> Iterator[int | None]:
        """`apply` for the length of a `with` block, which may be nested in another."""
        depth = self._swap.depth
        try:
            yield self._apply(average, nested=True)
        finally:
            self._swap.unwind(depth)

    def swap_on_eval(self, average: str) -> "torch.nn.Module":
        """A module around the model whose `eval()` applies the average and whose `train()` restores."""
        if not self._model.source.is_module:
            raise InvalidError("swap_on_eval needs a torch.nn.Module; with a dict, use applied")
        if average not in self._average_names():
            self.fetch(average)  # raises, with the names that there are
        from ._swap_module import SwapOnEval

        return SwapOnEval(self._model.source.model, self, self._swap, average)

    # Saving and loading

    def _average_names(self) -> list[str]:
        self.flush()
        return list(self.status()["averages"])

    def state_dict(self) -> dict[str, Any]:
        """All averages, clocks and meters, for the trainer's checkpoint."""
        names = self._average_names()

        def work(run: Any) -> dict[str, Any]:
            self._writer.check_once()
            fallbacks, averages = lib.polyak_run_fallbacks(run), {}
            for name in names:
                with _versions.opened(lib.polyak_run_state, run, name.encode()) as version:
                    averages[name] = _versions.read(version, self._model.is_torch).tensors
            state = {"clocks": _native.call_for_text(lib.polyak_run_clocks, run), "averages": averages}
            # A daemon that fell back on a checkpoint meanwhile has given parts of two states.
            return state if lib.polyak_run_fallbacks(run) == fallbacks else work(run)

        return self._call(work)

    def _load(self, load: Callable[[Any], object]) -> None:
        self.wait()

        def work(run: Any) -> None:
            fallbacks = lib.polyak_run_fallbacks(run)
            self._writer.send_once()
            try:
                load(run)
            except InvalidError:
                # The frozen tensors may have gone with a daemon in between.
                if lib.polyak_run_fallbacks(run) == fallbacks:
                    raise
                work(run)

        self._call(work)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Rewinds to a state. Without `strict`, averages match by name and new ones start now."""
        clocks, values = _states.split_state_dict(state)
        self._load(
            lambda run: lib.polyak_run_load_state(
                run, clocks, _native.array(_native.Values, values), len(values), strict
            )
        )

    def save(self, dir: Path) -> None:
        """Streams what `state_dict` holds into a folder, without a second copy in memory."""
        self._call(lambda _: self._writer.check_once())
        self._call(lambda run: lib.polyak_run_save(run, _native.path(dir)))

    def load(self, dir: Path, strict: bool = True) -> None:
        """`load_state_dict` for a folder from `save`."""
        self._load(lambda run: lib.polyak_run_load(run, _native.path(dir), strict))

    def _adopt(self, tensors: Mapping[str, Any], step: int, rules: list[bytes] | None = None) -> None:
        values = [
            _states.Values(name, _states.complete(self._model, given)) for name, given in tensors.items()
        ]
        texts = None if rules is None else _native.array(c_char_p, rules)
        step = _native.step(step)
        self._load(
            lambda run: lib.polyak_run_adopt(
                run, _native.array(_native.Values, values), texts, len(values), step
            )
        )

    def set(self, average: str, tensors: Any, step: int) -> None:
        """Takes over an average that was kept elsewhere up to `step`: a dict of tensors, or a module."""
        self._adopt({average: tensors}, step)

    def load_open_lm(self, checkpoint: Mapping[str, Any]) -> None:
        """Takes over every average from an open_lm checkpoint, which has each averager under its name."""
        self._adopt(*_states.read_open_lm(checkpoint, self._average_names()))


def _run_options(
    model: Model, averages: object, name: str | None, slots: int, on_busy: str
) -> _native.RunOptions:
    options = _native.RunOptions(
        name=None if name is None else _native.text(name, "a run's name"),
        tensors=model.describe(),
        tensor_count=len(model.entries),
        slots=_native.whole(slots, "slots", 1, 2**31),
        skip_when_busy=_native.choice(on_busy, "on_busy", ("block", "skip")) == "skip",
    )
    if isinstance(averages, str):
        options.shorthand = _native.text(averages, "averages")
    elif isinstance(averages, Mapping):
        rules = [
            _native.Average(name=_average(key), rule=_native.text(rule_text(key, rule), "a rule"))
            for key, rule in averages.items()
        ]
        options.averages, options.average_count = _native.array(_native.Average, rules), len(rules)
    else:
        raise InvalidError(
            f"averages must be a dict such as {{'ema': polyak.EMA(0.999)}}, not {averages!r:.80}"
        )
    return options


def attach(
    model: Any,
    averages: Mapping[str, Rule] | str,
    *,
    name: str | None = None,
    endpoint: str | Sidecar | None = None,
    key: Path | None = None,
    optimizer: Any = None,
    buffers: Literal["auto", "copy", "average", "skip"] = "auto",
    frozen: Literal["copy", "once", "average", "skip"] = "copy",
    roles: Mapping[str, Literal["average", "copy", "skip"]] | None = None,
    slots: int = 2,
    on_busy: Literal["block", "skip"] = "block",
    log_every: int = 1,
    timeout: float = 60,
) -> Run:
    """Starts averaging a model.

    model: a torch.nn.Module, or a dict of names to torch tensors or numpy arrays.
    averages: a dict of names to rules, or a shorthand such as "ema_0.999,poly_08_100".
    name: the run's name, for evaluators; made up if absent.
    endpoint: "ipc://PATH", "tcp://HOST:PORT" or a `Sidecar`; else $POLYAK_ENDPOINT, else `Sidecar()`.
    key: the .key file for a protected TCP endpoint; else $POLYAK_KEY.
    optimizer: one or a list; lets the copy overlap the next forward and backward pass.
    buffers: what to do with float buffers; "auto" averages norm statistics and copies the rest.
    frozen: what to do with parameters without requires_grad; "once" promises that they never change.
    roles: glob patterns of names to roles. The first match wins, also over `buffers` and `frozen`.
    slots: snapshots that may be in flight.
    on_busy: with no free slot or no daemon, "block", or "skip" the snapshot and count it.
    log_every: iterations in one window of a meter.
    timeout: seconds without progress before a wait raises.
    """
    described = Model(
        model, Policy(buffers, frozen, {} if roles is None else roles, isinstance(averages, str))
    )
    options = _run_options(described, averages, name, slots, on_busy)
    options.log_every = _native.whole(log_every, "log_every", 1, 2**53)
    overlap = Overlap(optimizer)
    if endpoint is None:
        endpoint = os.environ.get("POLYAK_ENDPOINT") or Sidecar()
    writer = Writer(Client(endpoint, timeout, key), described, overlap)
    try:
        run = Run(writer, writer.client.call(lambda: writer.attach(options)))
        overlap.install()
    except BaseException:
        writer.client.close()
        raise
    return run
