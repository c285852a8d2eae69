"""Kills under the real systemd units, whose sandbox must let a new daemon take the trainer's memory."""

import subprocess
import sys

import pytest

from daemons import ROOT
from machine import PREFIX, Machine, obstacle

BUILD = ROOT / "build/dev"

TRAINER = """
import os, signal, numpy, polyak
model, pids = {"w": numpy.zeros(100_000)}, set()
with polyak.attach(model, {"swa": polyak.SWA()}, endpoint="ipc:///run/polyak/socket") as run:
    for steps in ((1, 2), (3, 4), (5, 6, 7)):
        pids.add(pid := run.status()["daemon"]["pid"])
        for model["w"][:] in steps:
            run.update()
        if len(pids) < 3:
            os.kill(pid, signal.SIGKILL)
    print(len(pids), run.status()["lost"], *set(run.fetch("swa").tensors["w"].tolist()))
"""


@pytest.fixture
def machine(tmp_path):
    if not (BUILD / "systemd/system/polyakd.service").exists():
        pytest.skip("build/dev was built without libsystemd")
    if reason := obstacle():
        pytest.skip(reason)
    command = ["meson", "install", "-C", BUILD, "--no-rebuild", "--quiet", "--destdir", tmp_path / "staging"]
    subprocess.run(command, check=True)
    unit = tmp_path / "staging/usr/local/lib/systemd/system/polyakd.service"
    unit.write_text(unit.read_text().replace("/usr/local", PREFIX))
    machine = Machine(tmp_path, tmp_path / "staging/usr/local")
    try:
        machine.boot()
        yield machine
    finally:
        machine.halt()


def test_trainer_lives_through_kills_of_the_system_service(machine):
    machine.run("systemctl", "start", "polyakd.socket")
    assert machine.run(sys.executable, "-c", TRAINER).stdout == "3 0 4.0\n"
