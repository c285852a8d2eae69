"""One model in one dtype, with 1, 4 and 8 averages, against every peer."""

import torch

from .. import models, ours
from ..peers import Peers, fastest
from ..report import Table
from ..timing import interleave, timed

TITLES = {"gpt2": "GPT-2 small", "resnet50": "ResNet-50"}


def compare(model, count, size):
    """Milliseconds per update, by row."""
    peers, optimizer, idle_s = Peers(model, count), ours.idle_optimizer(model), size.pick(ours.IDLE_S, 0)
    is_narrow = next(model.parameters()).dtype != torch.float32
    with (
        ours.daemon() as daemon,
        ours.attached(daemon, model, count) as plain,
        ours.attached(daemon, model, count, optimizer=optimizer) as late,
    ):
        contenders = {
            "stall": ours.overlapped(late, optimizer, idle_s),
            "blocking": ours.blocking(plain),
            "lerp": timed(peers.lerp),
            **({"wide": peers.lerp_in_float32()} if is_narrow else {}),
            **peers.libraries(),
            "thread": peers.background(idle_s),
            "memcpy": peers.memcpy(),
        }
        ms = interleave(contenders, size)
    return {
        "Polyak: stall with `optimizer=`": ms["stall"],
        "Polyak: blocking `update`": ms["blocking", "update"],
        "Polyak: the daemon's pass": ms["blocking", "pass"],
        "`_foreach_lerp_`": ms["lerp"],
        **({"`lerp_` into float32 averages": ms["wide"]} if is_narrow else {}),
        **fastest(ms),
        "Background thread: stall": ms["thread", "stall"],
        "Background thread: its work": ms["thread", "work"],
        "`memcpy` of the model": ms["memcpy"],
    }


def table(name, title, model, counts, size):
    columns = [compare(model, count, size) for count in counts]
    return Table(
        name,
        [f"{title}, ms per update", *(f"{count} average{'s' * (count > 1)}" for count in counts)],
        [[row, *(column[row] for column in columns)] for row in columns[0]],
    )


def measure(name, dtype, size):
    model = getattr(models, name)(size, getattr(torch, dtype))
    yield table(f"{name}-{dtype}", f"{TITLES[name]}, {dtype}", model, size.pick((1, 4, 8), (1, 2)), size)
