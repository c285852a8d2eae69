"""One model in one dtype, with 1, 4 and 8 averages, against every peer."""

import torch

from .. import models, ours
from ..peers import LIBRARIES, Peers
from ..report import Table
from ..timing import interleave, seconds, timed

TITLES = {"gpt2": "GPT-2 small", "resnet50": "ResNet-50"}


def compare(model, count, peers, memcpy, size):
    """Milliseconds per update, by row."""
    peers.grow(count)
    optimizer = ours.IdleOptimizer(model)
    # Long enough for the background thread too, or its stall would only show a step that is too short.
    idle_s = max(size.pick(ours.IDLE_S, 0), 1.5 * seconds(peers.lerp))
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
            "memcpy": memcpy,
        }
        ms = interleave(contenders, size)
    return {
        "Polyak: stall with `optimizer=`": ms["stall"],
        "Polyak: blocking `update`": ms["blocking", "update"],
        "Polyak: the daemon's pass": ms["blocking", "pass"],
        "`_foreach_lerp_`": ms["lerp"],
        **({"`lerp_` into float32 averages": ms["wide"]} if is_narrow else {}),
        **{name: ms[name] for name in LIBRARIES},
        "Background thread: stall": ms["thread", "stall"],
        "Background thread: its work": ms["thread", "work"],
        "`memcpy` of the model": ms["memcpy"],
    }


def table(name, title, model, counts, size):
    peers = Peers(model, 0)
    memcpy = peers.memcpy()
    columns = [compare(model, count, peers, memcpy, size) for count in counts]
    return Table(
        name,
        [f"{title}, ms per update", *(f"{count} average{'s' * (count > 1)}" for count in counts)],
        [[row, *(column[row] for column in columns)] for row in columns[0]],
    )


def measure(name, dtype, size):
    model = getattr(models, name)(size, getattr(torch, dtype))
    yield table(f"{name}-{dtype}", f"{TITLES[name]}, {dtype}", model, size.pick((1, 4, 8), (1, 2)), size)
