"""What the figures were measured on."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import polyak

from . import ours


def _huge_pages(name):
    path = Path("/sys/kernel/mm/transparent_hugepage", name)
    return re.search(r"\[(.*)\]", path.read_text()).group(1) if path.exists() else "none"


def describe(size):
    import torch

    with ours.daemon() as daemon, polyak.connect(daemon.ipc) as connection:
        status = connection.status()["daemons"][0]
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cpus = len(os.sched_getaffinity(0))
    return {
        "Host": f"{name.group(1) if name else platform.machine()}, {cpus} CPUs, {memory_gib:.0f} GiB",
        "Huge pages": f"{_huge_pages('enabled')}; for shared memory, {_huge_pages('shmem_enabled')}",
        "Daemon": f"{status['kernels']} kernels, {status['threads']} threads (the default)",
        "Peers": f"{torch.get_num_threads()} threads; "
        + ", ".join(f"{name} {version(name)}" for name in ("torch", "timm", "diffusers", "ema-pytorch")),
        "Rounds": f"{size.rounds}, after one to warm up",
    }
