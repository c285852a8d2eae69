"""The Nth write fails as on a full disk, for every N: pwrite, fsync, rename, linkat and mkdir.

The failure is reported, what was there before stays whole, no partial file is left, and the next try works.
"""

import json
import os

import pytest
from countdown import WRITE, Countdown, Driver, Failure, exported, mean_at, saved_steps

from daemons import wait_until

FULL = "No space left on device"


@pytest.fixture
def countdown(temp):
    return Countdown(temp, WRITE)


@pytest.fixture
def trainer(countdown, endpoint):
    with Driver(countdown.env) as driver:
        driver(f"connect {endpoint}", "attach")
        yield driver


def attempt(driver, countdown, n, line):
    """Whether the line succeeded. It must fail just if a write did, and then name the cause and the place."""
    try:
        with countdown.failing(n):
            driver(line)
    except Failure as failure:
        assert failure.status == "io" and FULL in failure.message and "'/" in failure.message
        return False
    assert countdown.calls > 0 and not 0 < n <= countdown.calls
    return True


def test_export_leaves_the_earlier_file_or_the_new_one(countdown, trainer, tmp_path):
    path = tmp_path / "mean.safetensors"
    for n in countdown.each_n():
        step = 2 * n + 2
        trainer(f"update {step - 1}", "flush", f"export {path}", f"update {step}", "flush")
        succeeded = attempt(trainer, countdown, n, f"export {path}")
        # Only the sync of the folder comes after the rename.
        assert exported(path) in [
            pytest.approx(mean_at(s)) for s in ([step] if succeeded else [step - 1, step])
        ]
        assert list(tmp_path.iterdir()) == [path]


def test_save_leaves_the_earlier_save_or_the_new_one(countdown, trainer, tmp_path):
    trainer("update 1", f"save {tmp_path}/start")
    for n in countdown.each_n():
        folder = tmp_path / str(n)
        trainer(f"load {tmp_path}/start", f"save {folder}", "update 2")
        earlier = os.listdir(folder)
        succeeded = attempt(trainer, countdown, n, f"save {folder}")
        fetched = trainer(f"load {folder}", "fetch")
        assert fetched == mean_at(2) or (not succeeded and fetched == mean_at(1))
        # If only the last sync failed, a power cut could bring the earlier manifest back, so its files stay.
        assert saved_steps(trainer, folder, spared=() if succeeded else earlier) == fetched[:1]


def test_a_first_save_leaves_nothing_or_all(countdown, trainer, tmp_path):
    trainer("update 1")
    for n in countdown.each_n():
        folder = tmp_path / str(n) / "save"
        if not attempt(trainer, countdown, n, f"save {folder}") and not (folder / "manifest.json").exists():
            assert list(folder.glob("*")) == []
            trainer(f"save {folder}")
        assert saved_steps(trainer, folder) == [1]


def run_status(driver):
    return driver("status")["runs"][0]


def train_past_a_checkpoint(driver, daemon, temp):
    """Leaves the run with a checkpoint at step 1. One follows each load."""
    driver(f"connect {daemon.ipc}", "attach", "update 1", f"save {temp}/save", f"load {temp}/save")
    wait_until(lambda: run_status(driver)["checkpoint"]["step"] == 1, "a checkpoint")


def test_checkpoint_at_a_close_is_whole_or_reported(countdown, start_daemon, temp):
    daemon = start_daemon("--state-dir", temp / "state", env=countdown.env)
    with Driver() as driver:
        for n in countdown.each_n():
            train_past_a_checkpoint(driver, daemon, temp)
            with countdown.failing(n):
                assert driver("update 2", "close", "fetch") == mean_at(2)
            failed, error = 0 < n <= countdown.calls, run_status(driver)["checkpoint"]["error"]
            assert FULL in error if failed else error is None
            assert saved_steps(driver, temp / "state")[0] == (1 if failed else 2)
            driver("remove", "leave")


def test_timed_checkpoint_is_tried_again(countdown, start_daemon, temp):
    daemon = start_daemon("--state-dir", temp / "state", "--checkpoint-every", "0.1", env=countdown.env)

    def reach(step):
        driver(f"update {step}", "flush")
        wait_until(lambda: run_status(driver)["checkpoint"]["step"] == step, "a checkpoint")

    with Driver() as driver:
        train_past_a_checkpoint(driver, daemon, temp)
        reach(2)
        for step, n in enumerate(countdown.each_n(), start=3):
            failures = daemon.log.count(FULL)
            with countdown.failing(n):
                reach(step)
            assert daemon.log.count(FULL) - failures == (0 < n <= countdown.calls)
            assert saved_steps(driver, temp / "state") == [step, step - 1]
            assert driver("fetch") == pytest.approx(mean_at(step), rel=1e-5)


def test_checkpoint_at_sigterm_is_whole_or_reported(countdown, start_daemon, temp):
    for n in countdown.each_n():
        flags = "--state-dir", temp / f"state-{n}"
        daemon = start_daemon(*flags, env=countdown.env)
        with Driver() as trainer, Driver() as reader:
            train_past_a_checkpoint(trainer, daemon, temp)
            trainer("update 2", "flush")
            with countdown.failing(n):
                daemon.stop()
            failed = 0 < n <= countdown.calls
            assert (FULL in daemon.log) == failed
            assert saved_steps(reader, flags[1])[0] == (1 if failed else 2)
            daemon = start_daemon(*flags)
            assert reader(f"connect {daemon.ipc}", "fetch") == mean_at(1 if failed else 2)
        daemon.kill()


@pytest.mark.parametrize(
    ("name", "lines"),
    [("dllogger.json", ["log {}", "end_iteration", "flush"]), ("scores.json", ["score {}"])],
)
def test_a_log_loses_whole_lines_and_counts_them(countdown, start_daemon, temp, name, lines):
    daemon = start_daemon("--state-dir", temp / "state", env=countdown.env)
    path = temp / "state/runs/run" / name

    def has(value):
        return path.exists() and path.read_text().endswith(f"{value}}}}}\n")

    def log(driver, value):
        """Whether the value reached the file."""
        lost = run_status(driver)["lost_log_bytes"]
        driver(*(line.format(value) for line in lines))
        wait_until(lambda: has(value) or run_status(driver)["lost_log_bytes"] > lost, "the line")
        return has(value)

    with Driver() as driver:
        driver(f"connect {daemon.ipc}", "attach", "update 1", "flush")
        wait_until(lambda: run_status(driver)["checkpoint"]["time"], "the first checkpoint")
        assert log(driver, 0.25)
        for n in countdown.each_n():
            before = path.read_text()
            with countdown.failing(n):
                written = log(driver, n + 0.5)
            assert written != (0 < n <= countdown.calls)
            assert written or (path.read_text() == before and FULL in daemon.log)
            assert log(driver, n + 0.75) and path.read_text().startswith(before)
        assert all(json.loads(line.removeprefix("DLLL ")) for line in path.read_text().splitlines())
        assert driver("fetch") == mean_at(1)
