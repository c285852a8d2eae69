"""Reading GPT-2 small in float32 from a run with four averages, and the daemon's memory afterwards."""

import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np

import polyak
from daemons import cli

from .. import models, ours, remote
from ..peers import Peers
from ..report import Table, Target
from ..timing import interleave, seconds, timed

AVERAGES, SLOTS, VERSIONS = 4, 2, 2


def keeping(read):
    """Freeing what was read is not part of the read."""

    def step():
        kept = []
        return seconds(lambda: kept.append(read()))

    return step


def of_a_new_step(run, read, *arguments):
    """So that the time includes the daemon's freeze."""

    def step():
        run.update()
        run.flush()
        return keeping(lambda: read(*arguments, run.name, "0"))()

    return step


def make_keys(folder):
    """Makes `folder` a daemon's key folder, and returns a reader's key."""
    for name in ("server", "reader"):
        cli("keygen", folder / name, check=True)
    for role in ("readers", "trainers"):
        (folder / role).mkdir()
    shutil.copy(folder / "reader.pub", folder / "readers")
    return folder / "reader.key"


def measure(size):
    model = models.gpt2(size)
    peers, evaluated = Peers(model, 1), copy.deepcopy(model)
    model_bytes = sum(tensor.nbytes for tensor in models.floats(model))
    touched = bytearray(model_bytes)
    with (
        tempfile.TemporaryDirectory() as keys,
        remote.bare_stream(model_bytes) as receive,
        ours.daemon() as daemon,
        ours.attached(daemon, model, AVERAGES, slots=SLOTS) as run,
        polyak.connect(daemon.ipc) as local,
        polyak.connect(daemon.tcp) as plain,
    ):
        key = make_keys(Path(keys))
        with (
            ours.daemon("--keys", keys) as protected,
            ours.attached(protected, model, 1) as secret,
            polyak.connect(protected.tcp, key=key) as encrypted,
        ):
            contenders = {
                "`_foreach_copy_`": timed(peers.copy),
                "Local `load_into`": of_a_new_step(run, local.load_into, evaluated),
                "Local `fetch`": of_a_new_step(run, local.fetch),
                "Bare ZeroMQ stream": timed(lambda: receive(touched)),
                "Bare ZeroMQ stream into fresh memory": keeping(
                    lambda: receive(np.empty(model_bytes, np.uint8))
                ),
                "TCP `fetch`": of_a_new_step(run, plain.fetch),
                "TCP `load_into`": of_a_new_step(run, plain.load_into, evaluated),
                "Encrypted TCP `fetch`": of_a_new_step(secret, encrypted.fetch),
            }
            ms = interleave(contenders, size)
        for average in range(VERSIONS):
            local.fetch(run.name, str(average))
        peak_mib = ours.peak_bytes(daemon) / 2**20

    yield Table(
        "reads",
        [f"{model_bytes / 1e6:.0f} MB", "ms", "MB/s"],
        [[name, ms[name], model_bytes / 1000 / ms[name]] for name in contenders],
    )
    for figure, name, limit, peer in [
        ("Repeated local `load_into` of a new step", "Local `load_into`", 3, "`_foreach_copy_`"),
        ("Plain TCP `fetch` of a new step", "TCP `fetch`", 1.25, "Bare ZeroMQ stream"),
    ]:
        yield Target(figure, ms[name], limit, peer, ms[peer])
    allowed_mib = (AVERAGES + SLOTS + VERSIONS) * model_bytes / 2**20 + 64
    yield Target(
        "The daemon's peak memory",
        peak_mib,
        1,
        "Averages, slots, two versions and 64 MiB",
        allowed_mib,
        "MiB",
    )
