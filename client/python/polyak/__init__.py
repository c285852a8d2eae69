"""Weight averaging (EMA, SWA and more) in a daemon beside your training job.

A trainer calls `attach`, and an evaluator `evaluate` or `connect`.
"""

import importlib as _importlib
from types import ModuleType as _Module

from ._accuracy import accuracy
from ._attach import attach
from ._client import Sidecar
from ._connection import Connection, connect
from ._errors import (
    DeniedError,
    DisconnectedError,
    Error,
    FileError,
    InUseError,
    InvalidError,
    LimitError,
    MismatchError,
    NonFiniteError,
    NotFoundError,
    NoValueError,
    PolyakWarning,
    StepError,
    TimeoutError,
)
from ._evaluate import evaluate
from ._meters import Meter
from ._native import release as _release
from ._rules import EMA, SWA, Cosine, Degree, Latest, Poly, PostHoc, PowerEMA, Rule, Window
from ._run import Run
from ._scoring import Evaluation, Scored
from ._sweep import sweep
from ._versions import Version

__version__ = _release()

__all__ = [
    "EMA",
    "SWA",
    "Connection",
    "Cosine",
    "Degree",
    "DeniedError",
    "DisconnectedError",
    "Error",
    "Evaluation",
    "FileError",
    "InUseError",
    "InvalidError",
    "Latest",
    "LimitError",
    "Meter",
    "MismatchError",
    "NoValueError",
    "NonFiniteError",
    "NotFoundError",
    "Poly",
    "PolyakWarning",
    "PostHoc",
    "PowerEMA",
    "Rule",
    "Run",
    "Scored",
    "Sidecar",
    "StepError",
    "TimeoutError",
    "Version",
    "Window",
    "accuracy",
    "attach",
    "connect",
    "evaluate",
    "sweep",
]


def __getattr__(name: str) -> _Module:
    """The callbacks' modules import their frameworks, so they wait until they are asked for."""
    if name in ("lightning", "transformers"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
