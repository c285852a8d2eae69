"""A model ten times as large, in bfloat16 with one average, must cost the same per parameter."""

import torch

from .. import models, ours
from ..report import Target
from ..timing import interleave


def measure(size):
    small, large = models.gpt2(size, torch.bfloat16), models.gpt2_times_ten(size, torch.bfloat16)
    counts = {"small": models.parameter_count(small), "large": models.parameter_count(large)}
    with (
        ours.daemon() as small_daemon,
        ours.daemon() as large_daemon,
        ours.attached(small_daemon, small, 1) as small_run,
        ours.attached(large_daemon, large, 1) as large_run,
    ):
        ms = interleave({"small": ours.blocking(small_run), "large": ours.blocking(large_run)}, size)
        peaks = {"small": ours.peak_bytes(small_daemon), "large": ours.peak_bytes(large_daemon)}
    for figure, unit, totals in [
        ("blocking `update`", "ps", {name: ms[name, "update"] * 1e9 for name in counts}),
        ("the pass", "ps", {name: ms[name, "pass"] * 1e9 for name in counts}),
        ("the daemon's memory", "B", peaks),
    ]:
        each = {name: totals[name] / counts[name] for name in counts}
        title = f"{counts['large'] / 1e9:.1f}B parameters: {figure}, per parameter"
        yield Target(title, each["large"], 1.15, f"{counts['small'] / 1e6:.0f}M", each["small"], unit)
