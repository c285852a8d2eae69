"""What the tests of the framework callbacks share: the data, and averages worked out step by step."""

import torch
from torch import nn

import polyak

RULES = {"ema": polyak.EMA(0.8), "swa": polyak.SWA(start=2)}
#: Seven batches of four, so that groups of three leave a short one: three steps in an epoch.
ROWS = torch.randn(28, 4, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 2))


def whole(model):
    """A copy of the weights, gathered if they are sharded."""
    tensors = model.state_dict().items()
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t.clone() for name, t in tensors}


def reference(trail, decay=0.8):
    """RULES over the weights after each step, in float64."""
    averages = {"ema": {}, "swa": {}}
    for name, last in trail[-1].items():
        values = [weights[name].double() for weights in trail]
        ema = values[0]
        for value in values[1:]:
            ema = decay * ema + (1 - decay) * value
        swa = torch.stack(values[2:] or values[-1:]).mean(0)
        for average, value in (("ema", ema), ("swa", swa)):
            averages[average][name] = value.float() if last.is_floating_point() else last
    return averages


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


def taken_out(averaging, model):
    """Every average, as a user gets it after training."""
    found = {}
    for name in RULES:
        averaging.load_into(model, name)
        found[name] = whole(model)
    return found


def from_rank_0(value):
    """Rank 0's, since each rank has BatchNorm statistics of its own."""
    torch.distributed.broadcast_object_list(box := [value])
    return box[0]
