"""Real training on the CPU, where the daemon competes with the trainer for the cores."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from .. import models, ours
from ..peers import Peers
from ..report import Table
from ..timing import interleave, seconds

AVERAGES = 4


def nothing():
    pass


def trainer(model, optimizer, size, after=nothing, before=nothing, drain=nothing):
    """Seconds per step, with the averaging's last work included."""
    side, steps = size.pick(64, 16), size.pick(4, 2)
    images, labels = torch.randn(4, 3, side, side), torch.arange(4)

    def train():
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            before()
            optimizer.step()
            after()
        drain()

    return lambda: seconds(train) / steps


def measure(size):
    model = models.resnet50(size)
    # Overlap watches its model's weights, so no other optimizer may write to them.
    watched = copy.deepcopy(model)
    optimizer, hooked = (torch.optim.SGD(m.parameters(), lr=1e-3, momentum=0.9) for m in (model, watched))
    peers = Peers(model, AVERAGES)
    with (
        ThreadPoolExecutor(1) as pool,
        ours.daemon() as daemon,
        ours.attached(daemon, model, AVERAGES) as plain,
        ours.attached(daemon, watched, AVERAGES, optimizer=hooked) as late,
    ):

        def join():
            pool.submit(nothing).result()

        contenders = {
            "No averages": trainer(model, optimizer, size),
            "`_foreach_lerp_`": trainer(model, optimizer, size, peers.lerp),
            "Background thread": trainer(model, optimizer, size, lambda: pool.submit(peers.lerp), join, join),
            "Polyak, blocking": trainer(model, optimizer, size, plain.update, drain=plain.flush),
            "Polyak, with `optimizer=`": trainer(watched, hooked, size, late.update, drain=late.flush),
        }
        # More rounds, since the differences are small beside a step.
        ms = interleave(contenders, replace(size, rounds=2 * size.rounds))
    yield Table(
        "training",
        ["ResNet-50, four averages", "ms per step", "Added, ms"],
        [[name, ms[name], ms[name] - ms["No averages"] or None] for name in contenders],
    )
