"""What each rank pays under torchrun: GPT-2 small in float32 with four averages, on one host."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import polyak
import ranks

from .. import models, ours
from ..report import Table
from ..timing import Size, seconds

AVERAGES = {str(index): polyak.EMA(half_life=100 * 2**index) for index in range(4)}


def kib(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


def costs(model, size):
    optimizer, before_kib, stalls = ours.IdleOptimizer(model), kib("self", "RssAnon"), []
    with polyak.attach(model, AVERAGES, optimizer=optimizer) as run:
        for _ in range(3 + 2 * size.rounds):
            dist.barrier()
            update = seconds(run.update)
            time.sleep(size.pick(ours.IDLE_S, 0))
            stalls.append(update + optimizer.step())
            run.flush()
        dist.barrier()
        status = run.status()
        assert status["overlap"]["mode"] == "overlap", status["overlap"]
        return {
            "stall": statistics.median(stalls[3:]) * 1000,
            "trainer": (kib("self", "RssAnon") - before_kib) / 1024,
            "daemon": kib(status["daemon"]["pid"], "VmHWM") / 1024,
        }


def on_each_rank(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    size = Size(**json.loads(os.environ["BENCH_SIZE"]))
    torch.manual_seed(0)
    model = models.gpt2(size)
    found = {"Replicated": costs(model, size)}
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    found["FSDP2"] = costs(model, size)
    (folder / f"{rank}.json").write_text(json.dumps(found))


def launch(count, size):
    env = {"BENCH_SIZE": json.dumps(vars(size))}
    env["PYTHONPATH"] = os.pathsep.join(
        [*(str(Path(__file__).parents[2] / name) for name in ("", "support")), os.environ["PYTHONPATH"]]
    )
    with tempfile.TemporaryDirectory(prefix="pk", dir="/tmp") as folder:
        output = ranks.finish(ranks.torchrun(count, __name__, folder, "on_each_rank", env=env))
        outcomes = ranks.outcomes(folder, "on_each_rank", count)
        assert outcomes == [""] * count, (outcomes, output)
        return [json.loads(Path(folder, f"on_each_rank/{rank}.json").read_text()) for rank in range(count)]


def measure(size):
    launches = {count: launch(count, size) for count in size.pick((1, 2, 4), (1,))}
    rows = []
    for kind in ("Replicated", "FSDP2"):
        for count, found in launches.items():
            first, *others = (each[kind] for each in found)
            stall = max((other["stall"] for other in others), default=None)
            trainer = max(each[kind]["trainer"] for each in found)
            rows.append([f"{kind}, {count}", first["stall"], stall, first["daemon"] / count, trainer])
    columns = ["Stall of rank 0, ms", "Worst other, ms", "Daemon's MiB per rank", "Added to a rank's own MiB"]
    yield Table("ranks", ["Model, ranks", *columns], rows)
