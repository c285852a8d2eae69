"""What folding only every 10th or 100th step does to an average, in a real training on digits."""

import copy

import torch
from torch import nn

import polyak

from .. import models, ours
from ..report import Table

RULES = {
    "`EMA(0.999)`": lambda every: polyak.EMA(0.999, every=every, init="attach"),
    "`SWA()`": lambda every: polyak.SWA(every=every),
}
INTERVALS = (1, 10, 100)
HELD_OUT = 500


def digits():
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    return images[order].float() / 16, labels[order]


@models.one_thread()
def train(model, run, images, labels, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    for batch in torch.randint(len(labels), (steps, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        run.update()


@torch.no_grad()
def judge(model, reference, images, labels):
    given, exact = (nn.utils.parameters_to_vector(m.parameters()) for m in (model, reference))
    scores = model(images)
    return [
        f"{(given - exact).norm() / exact.norm():.2%}",
        f"{nn.functional.cross_entropy(scores, labels):.4f}",
        f"{(scores.argmax(1) == labels).float().mean():.1%}",
    ]


def measure(size):
    torch.manual_seed(0)
    images, labels = digits()
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    averages = {f"{i}-{n}": rule(n) for i, rule in enumerate(RULES.values()) for n in INTERVALS}
    loaded = {name: copy.deepcopy(model) for name in averages}
    with ours.daemon() as daemon, polyak.attach(model, averages, endpoint=daemon.ipc) as run:
        train(model, run, images[HELD_OUT:], labels[HELD_OUT:], size.pick(5000, 100))
        for name, target in loaded.items():
            run.load_into(target, name)
    held_out, rows = (images[:HELD_OUT], labels[:HELD_OUT]), []
    for i, rule in enumerate(RULES):
        rows += [
            [f"{rule}, `every={n}`", *judge(loaded[f"{i}-{n}"], loaded[f"{i}-1"], *held_out)]
            for n in INTERVALS
        ]
    rows.append(["The live weights, against the EMA", *judge(model, loaded["0-1"], *held_out)])
    yield Table("intervals", ["Average", "Distance from `every=1`", "Held-out loss", "Accuracy"], rows)
