import contextlib
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

import polyak
from daemons import Daemon

tempfile.gettempdir()  # remembered now, before a test points TMPDIR at a folder that goes away

# A shell starts background jobs with SIGINT ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def temp(monkeypatch):
    """A TMPDIR of the test's own, short enough for sockets, so that it finds no daemon but its own."""
    folder = tempfile.mkdtemp(prefix="pk", dir="/tmp")
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.delenv("POLYAK_ENDPOINT", raising=False)
    yield Path(folder)
    shutil.rmtree(folder)


@pytest.fixture
def start_daemon(temp):
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            daemon = Daemon(tempfile.mkdtemp(dir=temp), *flags, **options)
            stack.callback(daemon.stop)
            return daemon

        yield start


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def state(temp):
    return temp / "state"


@pytest.fixture
def keeper(start_daemon, state):
    return lambda *flags, **options: start_daemon("--state-dir", state, *flags, **options)


@pytest.fixture(params=["ipc", "tcp"])
def endpoint(request, daemon):
    return getattr(daemon, request.param)


@pytest.fixture
def attach(start_daemon):
    """polyak.attach, with the runs closed at the end, before any daemon stops."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(polyak.attach(*arguments, **options))
