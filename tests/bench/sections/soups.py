"""`polyak average` over checkpoints of GPT-2 small, beside two torch scripts. Each run is a new process."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from .. import models
from ..report import Table, Target
from ..timing import interleave

CHECKPOINTS = 8

SCRIPT = """
import os, sys, time
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
*paths, out = sys.argv[1:]
started = time.perf_counter()
{}
save_file(soup, out, dict(format="pt"))
saved = time.perf_counter()
os.fsync(os.open(out, os.O_RDONLY))
print(saved - started, time.perf_counter() - started)
"""

# Both add in float32, which is cheaper than Polyak's double.
PEERS = {
    "torch, `load_file`": """
sums = {}
for path in paths:
    for name, tensor in load_file(path).items():
        dtype = tensor.dtype
        sums[name] = sums[name].add_(tensor) if name in sums else tensor.to(torch.float32, copy=True)
soup = {name: total.div_(len(paths)).to(dtype) for name, total in sums.items()}
""",
    "torch, `safe_open`": """
soup, files = {}, [safe_open(path, "pt") for path in paths]
for name in files[0].keys():
    first = files[0].get_tensor(name)
    total = first.to(torch.float32, copy=True)
    for file in files[1:]:
        total.add_(file.get_tensor(name))
    soup[name] = total.div_(len(paths)).to(first.dtype)
""",
}

# A child's peak starts at its parent's size, so the parent must be a small process.
WATCH = """
import os, sys, time
started = time.perf_counter()
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
own = 0
while not (ended := os.wait4(pid, os.WNOHANG))[0]:
    with open(f"/proc/{pid}/status") as status:
        own = max([own, *(int(line.split()[1]) for line in status if line.startswith("RssAnon"))])
    time.sleep(0.005)
print(time.perf_counter() - started, ended[2].ru_maxrss, own)
sys.exit(ended[1] != 0)
"""


def contender(command, out, size):
    def run():
        out.unlink(missing_ok=True)
        watched = [sys.executable, "-S", "-c", WATCH, *command, out]
        done = subprocess.run(watched, capture_output=True, check=True)
        *inside, whole, resident_kib, own_kib = map(float, done.stdout.split())
        unsynced, work = inside or (whole, whole)
        # interleave() multiplies by 1,000.
        mib = {"resident": resident_kib / 1024 / 1000, "own": own_kib / 1024 / 1000}
        return {"whole": whole, "work": work, "unsynced": unsynced} | mib

    return run if not size.tiny else functools.cache(run)  # torch takes seconds to import


def save_checkpoints(dtype, size, folder):
    tensors = dict(models.gpt2(size, getattr(torch, dtype)).named_parameters())
    paths = [folder / f"step-{i}.safetensors" for i in range(size.pick(CHECKPOINTS, 2))]
    for path in paths:
        save_file({name: tensor.detach().mul_(1.01) for name, tensor in tensors.items()}, path)
    subprocess.run(["sync", *paths], check=True)
    return paths


def compare(paths, size):
    commands = {"`polyak average`": ["polyak", "average", *paths, "-o"]} | {
        name: [sys.executable, "-c", SCRIPT.format(body), *paths] for name, body in PEERS.items()
    }
    outs = {name: paths[0].with_name(f"soup-{i}") for i, name in enumerate(commands)}
    found = interleave({name: contender(commands[name], outs[name], size) for name in commands}, size)
    ours, *others = map(load_file, outs.values())
    for other in others:
        torch.testing.assert_close(ours, other)
    return found


def measure(size):
    rows, keys = [], ("whole", "work", "unsynced", "resident", "own")
    for dtype in size.pick(("float32", "bfloat16"), ("float32",)):
        with tempfile.TemporaryDirectory() as folder:
            found = compare(save_checkpoints(dtype, size, Path(folder)), size)
        ours = "`polyak average`"
        rows += [[f"{name}, {dtype}", *(found[name, key] for key in keys)] for name in (ours, *PEERS)]
        best = min(PEERS, key=lambda name: found[name, "work"])
        figure = f"A soup of {CHECKPOINTS} checkpoints in {dtype}"
        yield Target(figure, found[ours, "work"], 1, f"{best}, after its imports", found[best, "work"])
    columns = ["Process, ms", "After imports, ms", "And without fsync, ms", "Peak RSS, MiB", "Not files, MiB"]
    yield Table("soups", [f"{CHECKPOINTS} checkpoints", *columns], rows)
