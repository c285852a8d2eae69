"""How soon a busy daemon answers `status`: GPT-2 small in float32, four averages."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import polyak

from .. import models, ours, remote
from ..report import Table, Target


def measure(size):
    model = models.gpt2(size)
    with (
        ours.daemon() as daemon,
        ours.attached(daemon, model, 4) as run,
        polyak.connect(daemon.tcp) as reader,
    ):

        def update():
            run.update()
            run.flush()

        def fetch():
            for _ in range(2 * size.rounds):
                reader.fetch(run.name, "0")

        def both():
            with ThreadPoolExecutor(1) as pool:
                fetching = pool.submit(fetch)
                while not fetching.done():
                    update()
                fetching.result()

        reader.fetch(run.name, "0")
        loads = {
            "Updates": lambda: [update() for _ in range(6 * size.rounds)],
            "TCP fetches": fetch,
            "Both": both,
        }
        rows = {}
        for name, load in loads.items():
            ms = remote.round_trips_ms(daemon.ipc, load)
            rows[name] = [float(np.quantile(ms[call], q)) for call in ("status", "echo") for q in (0.5, 0.99)]
    yield Table(
        "latency",
        ["Round trips in ms, during", "`status`, median", "`status`, p99", "Echo, median", "Echo, p99"],
        [[name, *row] for name, row in rows.items()],
    )
    yield Target("`status` during passes and fetches, p99", rows["Both"][1], 1, "Fixed", 5.0)
