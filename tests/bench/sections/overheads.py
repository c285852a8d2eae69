"""Costs that do not come from bytes: many tiny tensors, and logging."""

import torch

import polyak

from .. import models, ours
from ..report import Table
from ..timing import interleave, seconds
from . import matrix


def per_call(work, run, calls):
    def repeat():
        for _ in range(calls):
            work()
        run.flush()

    return lambda: seconds(repeat) / calls


def measure(size):
    yield matrix.table("tiny", "2,000 tiny tensors", models.many_tensors(size), size.pick((1, 4), (1,)), size)

    rules = {"rare": polyak.EMA(0.999, every=10**9)}
    one, ten, tensor = {"loss": 0.5}, {f"loss{i}": 0.5 for i in range(10)}, {"loss": torch.tensor(0.5)}
    with ours.daemon() as daemon, polyak.attach(torch.nn.Linear(1, 1), rules, endpoint=daemon.ipc) as run:
        calls = {
            "`log` of one number": lambda: run.log(one),
            "`log` of ten numbers": lambda: run.log(ten),
            "`log` of one CPU tensor": lambda: run.log(tensor),
            "`update` when no average is due": run.update,
        }
        ms = interleave({name: per_call(work, run, size.pick(1000, 2)) for name, work in calls.items()}, size)
    yield Table("calls", ["Call", "µs"], [[name, ms[name] * 1000] for name in calls])
