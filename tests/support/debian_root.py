"""A bare Debian system in a folder, and programs that run inside it. Needs root."""

import fcntl
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "paged-dev"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What a container engine would pass in, so that the network works as it does outside.
NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts")
NETWORK_VARIABLES = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
HUB_VARIABLES = {name: value for name, value in os.environ.items() if name.endswith("_TIMEOUT") and "HF_HUB" in name}

MOUNT_AND_ENTER = """
root=$1 mode=$2; shift 2
mount --bind "$root" "$root"
while [ "$1" != -- ]; do mount --rbind "$1" "$root$2"; shift 2; done; shift
mount -o "remount,bind,$mode" "$root"
exec chroot "$@"
"""


def debian_archive() -> Path:
    """Debian 12's essential packages and apt, as a tar file that is kept between runs."""
    if os.geteuid() or not shutil.which("debootstrap"):
        pytest.skip("needs root and debootstrap")
    archive, scratch = CACHE / "debian-12.tar", CACHE / "debian-12.new"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "debian-12.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            shutil.rmtree(scratch, ignore_errors=True)
            subprocess.run(["unshare", "--mount", "debootstrap", "--variant=minbase", "bookworm", scratch], check=True)
            caches = ["--exclude=./var/cache/apt/*", "--exclude=./var/lib/apt/lists/*"]
            subprocess.run(["tar", "-C", scratch, *caches, "-cf", f"{scratch}.tar", "."], check=True)
            Path(f"{scratch}.tar").rename(archive)
            shutil.rmtree(scratch)
    return archive


@dataclass
class Root:
    folder: Path
    user: str = "0:0"
    read_only: bool = False
    env: Mapping[str, str] = field(default_factory=lambda: {"PATH": PATH, "HOME": "/root"})
    volumes: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def bare(cls, folder: Path, **volumes: Path) -> "Root":
        """Each volume appears under its name, at the top."""
        archive = debian_archive()
        folder.mkdir()
        subprocess.run(["tar", "-C", folder, "-xf", archive], check=True)
        return cls(folder, volumes={f"/{name}": path for name, path in volumes.items()})

    def command(self, *words: object) -> list[str]:
        """The mounts are the command's own, and end with it."""
        mounts = {**{path: Path(path) for path in ("/proc", "/sys", "/dev", *NETWORK_FILES)}, **self.volumes}
        for inside, outside in mounts.items():
            target = self.folder / inside.lstrip("/")
            if not target.exists():
                target.mkdir(parents=True) if outside.is_dir() else target.touch()
        pairs = [part for inside, outside in mounts.items() for part in (outside, inside)]
        variables = [f"{name}={value}" for name, value in {**NETWORK_VARIABLES, **self.env}.items()]
        enter = ["unshare", "--mount", "sh", "-ec", MOUNT_AND_ENTER, "-", self.folder, "ro" if self.read_only else "rw"]
        inner = [f"--userspec={self.user}", self.folder, "env", "-i", *variables, *words]
        return [str(part) for part in (*enter, *pairs, "--", *inner)]

    def attempt(self, script: str) -> subprocess.CompletedProcess[str]:
        command = self.command("sh", "-ec", script)
        return subprocess.run(command, input="", capture_output=True, text=True, timeout=3600, check=False)

    def run(self, script: str) -> str:
        result = self.attempt(script)
        assert result.returncode == 0, f"{script}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
        return result.stdout

    def as_build_dir(self, folder: Path, *program: str) -> Path:
        """For a Daemon: a folder whose bin/paged runs `program` in here."""
        script = folder / "bin/paged"
        script.parent.mkdir(parents=True)
        script.write_text(f'#!/bin/sh\nexec {shlex.join(self.command(*program))} "$@"\n')
        script.chmod(0o755)
        return folder
