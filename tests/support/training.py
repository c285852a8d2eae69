"""Small torch models and loops for tests."""

import torch
from torch import nn

import polyak

HALF = {"ema": polyak.EMA(0.5, init="attach")}
LATEST = {"latest": polyak.Latest()}


def fill(model, value):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(value)
    return model


def scalar(value=0.0):
    """The model y = value * x."""
    return fill(nn.Linear(1, 1, bias=False), value)


def offer(run, model, *values):
    for value in values:
        fill(model, value)
        run.update()


def value_of(run, average="ema"):
    return run.fetch(average).tensors["weight"].item()


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def batch(step):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(step))


def backward(model, step):
    model.zero_grad()
    loss = model(batch(step)).square().mean()
    loss.backward()
    return loss


def train(model, optimizer, run, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        run.update()


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(actual, expected):
    """The same keys, dtypes and values, in nested dicts."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_state(actual, expected):
    assert actual["clocks"] == expected["clocks"]
    assert_same(actual["averages"], expected["averages"])


def overlap_mode(run):
    return run.status()["overlap"]["mode"]
