"""The averaging rules, as plain values. libpolyak checks them at `attach`, and the daemon does the maths."""

import dataclasses
import numbers
from dataclasses import dataclass
from typing import Literal

from ._errors import InvalidError


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What every rule takes.

    start: the average begins after this step; "now" is the step before the first update.
    every: fold once in this many steps.
    clock: with "steps" a snapshot stands for every step since the last; with "updates", for one.
    dtype: the precision of the average itself.
    """

    start: int | Literal["now"] = 0
    every: int = 1
    clock: Literal["steps", "updates"] = "steps"
    dtype: Literal["float32", "float64"] = "float32"


@dataclass(frozen=True)
class EMA(Rule):
    """An exponential moving average, by its decay per step or its half-life in steps."""

    decay: float | None = None
    _: dataclasses.KW_ONLY
    half_life: float | None = None
    warmup: Literal["ratio", "power", "exp"] | None = None
    inv_gamma: float = 1
    power: float = 2 / 3
    tau: float = 2000
    debias: bool = False
    init: Literal["first", "attach"] = "first"


@dataclass(frozen=True)
class SWA(Rule):
    """The plain mean of all steps since `start`."""


@dataclass(frozen=True)
class Poly(Rule):
    """Polynomial-decay averaging: the larger `eta`, the more the recent steps count."""

    eta: float = 0


@dataclass(frozen=True)
class PowerEMA(Rule):
    """An average whose width stays the share `sigma_rel` of the training so far."""

    sigma_rel: float | None = None
    _: dataclasses.KW_ONLY
    gamma: float | None = None


@dataclass(frozen=True)
class Cosine(Rule):
    """Weighs each step by the drop of a cosine schedule over `steps`."""

    steps: int


@dataclass(frozen=True)
class Degree(Rule):
    """Weighs each step by the drop of the schedule (1 - t/steps)^power."""

    power: float
    steps: int


@dataclass(frozen=True)
class Latest(Rule):
    """No average: the weights of the last fold."""


def _spell(value: object) -> str:
    if isinstance(value, bool | numbers.Integral):
        return str(value)
    if isinstance(value, numbers.Real):
        return repr(float(value))
    return str(value).removeprefix("torch.")


def rule_text(name: str, rule: object) -> str:
    """The form in which libpolyak takes a rule."""
    if isinstance(rule, str):
        return rule
    if not isinstance(rule, Rule):
        raise InvalidError(f"average {name!r} needs a rule such as polyak.EMA(0.999), not {rule!r:.80}")
    settings = ((field.name, getattr(rule, field.name)) for field in dataclasses.fields(rule))
    arguments = ", ".join(f"{key}={_spell(value)}" for key, value in settings if value is not None)
    return f"{type(rule).__name__}({arguments})"
