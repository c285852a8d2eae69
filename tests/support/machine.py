"""A private systemd, booted as PID 1 in fresh namespaces, with an installation of Polyak in /opt/polyak.

Its root is a tmpfs, and what it shares with the host is read-only. It loads none of the host's system units,
and all that it starts stays in one new cgroup, which goes when it does.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import polyak
from daemons import wait_until

PREFIX = "/opt/polyak"
SYSTEMD = next(filter(os.path.exists, ("/usr/lib/systemd/systemd", "/lib/systemd/systemd")), None)
USERS = {"root": 0, "alice": 1000, "bob": 1001}
PATH = f"{PREFIX}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PACKAGE = Path(polyak.__file__).parents[1]
NAMESPACES = ("--mount", "--pid", "--net", "--ipc", "--uts", "--cgroup")

# Arguments: a folder with the root's first files and an empty one to mount on, then the folders to share.
BOOT = f"""
files=$1 root=$2
shift 2
mount -t tmpfs -o mode=755 root "$root"
cp -a "$files/." "$root"
cd "$root"
mkdir -p dev proc sys run tmp var/tmp var/log var/lib host
chmod 1777 tmp var/tmp
for folder; do
    if [ -L "$folder" ] && [ "$(dirname "$folder")" = / ]; then
        cp -P "$folder" .
    elif [ -d "$folder" ]; then
        mkdir -p ".$folder"
        mount --bind -o ro "$folder" ".$folder"
    fi
done
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 run run
# Users' sandboxes need this folder, which on a full system the first sandboxed service leaves behind.
mkdir -p run/systemd/unit-root
mount -t tmpfs -o mode=755 dev dev
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
pivot_root . host
umount --lazy /host
systemd-sysusers {PREFIX}/lib/sysusers.d/polyak.conf
usermod --append --groups polyak alice
exec setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio,-syslog,-audit_control,-audit_write \\
    env -i container=test SYSTEMD_GENERATOR_PATH=/nowhere SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nowhere \\
    SYSTEMD_UNIT_PATH=/etc/systemd/system:{PREFIX}/lib/systemd/system \\
    {SYSTEMD} --system --unit=multi-user.target --log-target=console
"""

FILES = {
    "etc/passwd": "".join(f"{name}:x:{n}:{n}::/home/{name}:/bin/sh\n" for name, n in USERS.items()),
    "etc/group": "".join(f"{name}:x:{n}:\n" for name, n in USERS.items()),
    "etc/machine-id": "1" * 32 + "\n",
    "etc/os-release": "ID=test\n",
    "etc/systemd/system.conf": "[Manager]\nDefaultStandardOutput=null\nDefaultLimitCORE=0\n",
    "etc/systemd/user.conf": "[Manager]\nDefaultStandardOutput=null\n",
    "etc/systemd/system/alice.service": f"""
        [Service]
        Type=notify
        User=alice
        Delegate=yes
        RuntimeDirectory=user/1000
        Environment=XDG_RUNTIME_DIR=/run/user/1000 XDG_DATA_DIRS={PREFIX}/share
        Environment=SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nowhere
        ExecStart={SYSTEMD} --user
        """,
} | {
    f"etc/systemd/system/{name}.target": "[Unit]\nDefaultDependencies=no\n"
    for name in ("sysinit", "basic", "sockets", "multi-user", "shutdown")
}


def own_cgroup():
    """This process's folder in the unified hierarchy, or None."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    top = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), None)
    own = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
    return Path(top + own) if top and own else None


def obstacle():
    """Why no machine can boot here, or None."""
    if os.geteuid() != 0:
        return "booting systemd in namespaces needs root"
    if not SYSTEMD:
        return "systemd is not installed"
    if not (cgroup := own_cgroup()) or not os.access(cgroup, os.W_OK):
        return "booting systemd needs a writable cgroup2 hierarchy"
    trial = subprocess.run(["unshare", *NAMESPACES, "--fork", "true"], capture_output=True, text=True)
    return f"cannot make namespaces: {trial.stderr.strip()}" if trial.returncode else None


class Machine:
    def __init__(self, folder, prefix):
        self._folder, self._process, self._cgroup, self.pid = folder, None, None, None
        files = folder / "files"
        shutil.copytree(prefix, files / PREFIX[1:], symlinks=True)
        for name, text in FILES.items():
            (files / name).parent.mkdir(parents=True, exist_ok=True)
            (files / name).write_text(text)
        home = files / "home/alice"
        home.mkdir(parents=True)
        os.chown(home, USERS["alice"], USERS["alice"])
        (folder / "root").mkdir()

    def boot(self):
        self._cgroup = Path(tempfile.mkdtemp(prefix="polyak-test-", dir=own_cgroup()))
        self._cgroup.chmod(0o755)
        system = ["/usr", "/bin", "/sbin", "/lib", "/lib64"]
        python = sorted({sys.base_prefix, sys.prefix, str(PACKAGE)})
        command = ["sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', self._cgroup]
        command += ["setpriv", "--pdeathsig=KILL", "unshare", *NAMESPACES, "--kill-child"]
        command += [
            "sh",
            "-ec",
            BOOT,
            "boot",
            self._folder / "files",
            self._folder / "root",
            *system,
            *python,
        ]
        log = self._folder / "boot.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={"PATH": PATH},
                start_new_session=True,
            )

        def is_up():
            assert self._process.poll() is None, log.read_text()
            first = self._cgroup / "init.scope/cgroup.procs"
            pids = first.read_text().split() if first.exists() else []
            self.pid = next((int(pid) for pid in pids if self._is_init(pid)), None)
            return self.pid and self.run("systemctl", "is-system-running", check=False).stdout == "running\n"

        wait_until(is_up, "systemd to boot")

    @staticmethod
    def _is_init(pid):
        try:
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        except (FileNotFoundError, ProcessLookupError):
            return False
        return any(line.startswith("NSpid:") and line.split()[-1] == "1" for line in lines)

    def halt(self):
        if self._process:
            if self.pid and self._process.poll() is None:
                os.kill(self.pid, signal.SIGKILL)
            else:
                self._process.kill()
            self._process.wait()
        if self._cgroup:
            wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text(), "the halt")
            for folder, _, _ in os.walk(self._cgroup, topdown=False):
                os.rmdir(folder)

    def path(self, path):
        """Where a file of the machine's is seen from outside."""
        return Path(f"/proc/{self.pid}/root{path}")

    def run(self, *command, user="root", check=True, **env):
        enter = ["nsenter", f"--target={self.pid}", *NAMESPACES]
        become = ["setpriv", f"--reuid={USERS[user]}", f"--regid={USERS[user]}", "--init-groups"]
        env = {"PATH": PATH, "PYTHONPATH": str(PACKAGE), "HOME": f"/home/{user}"} | env
        done = subprocess.run(
            [*enter, *become, *map(str, command)], capture_output=True, text=True, env=env, timeout=60
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done
