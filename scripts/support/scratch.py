"""One caller's throwaway home, and the commands that run there."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .host import CLONE_NEWNS, MS_PRIVATE, MS_REC, PATH, SCRIPTS, die, libc

ORDINARY_ID = 54321
DEADLINE_SECONDS = 120
MS_BIND = 0x1000

Stream = int | IO[bytes]


class Scratch:
    def __init__(self, top: Path, as_root: bool) -> None:
        self.top = top
        self.home = top / "home"
        self.changes_user = os.geteuid() == 0 and not as_root
        self.uid = ORDINARY_ID if self.changes_user else os.geteuid()
        self.write(self.home, {".gitconfig": "[user]\nname = Ada\nemail = ada@example.org\n"})
        self.hand_over(top)
        if self.changes_user:
            self.register()

    def register(self) -> None:
        """Names the user, in a mount table of our own. Otherwise each launch asks the name service."""
        libc("unshare", CLONE_NEWNS)
        libc("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)
        entries = {"passwd": f"{self.uid}:{self.uid}::{self.home}:/bin/sh", "group": f"{self.uid}:"}
        for name, entry in entries.items():
            listed = Path("/etc", name).read_text().splitlines()
            (self.top / name).write_text("\n".join([*listed, f"ada:x:{entry}", ""]))
            libc("mount", bytes(self.top / name), f"/etc/{name}".encode(), None, MS_BIND, None)

    def hand_over(self, path: Path) -> None:
        if self.changes_user:
            subprocess.run(["chown", "-hR", f"{self.uid}:{self.uid}", path], check=True)

    def write(self, directory: Path, files: dict[str, str]) -> Path:
        for parent in {os.path.dirname(name) for name in files}:
            (directory / parent).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (directory / name).write_text(content)
        self.hand_over(directory)
        return directory

    def install(self, runner: Path, label: str = "bin") -> str:
        """Copies a binary to where the caller can reach it, and no build can replace it."""
        (self.top / label).mkdir()
        return str(shutil.copy(runner, self.top / label / "sandbox-run"))

    def compile(self, name: str, linking: str = "-static") -> Path:
        """Builds one of the C programs that lie beside this file, once."""
        program = self.top / name
        if not program.exists():
            source = SCRIPTS / f"support/{name}.c"
            subprocess.run(["cc", "-O2", "-Wall", "-Wextra", linking, "-o", program, source], check=True)
        return program

    def start(
        self, command: list[str], directory: Path, stdin: Stream, stdout: Stream, stderr: Stream
    ) -> subprocess.Popen[bytes]:
        """No stream should be our own: were that a terminal, relaying it would be part of a launch."""
        return subprocess.Popen(
            command,
            cwd=directory,
            env={"PATH": PATH, "HOME": str(self.home)},
            bufsize=0,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            user=self.uid if self.changes_user else None,
            group=self.uid if self.changes_user else None,
            extra_groups=[] if self.changes_user else None,
        )

    def attempt(self, command: list[str], directory: Path) -> subprocess.CompletedProcess[str]:
        with self.start(command, directory, subprocess.DEVNULL, subprocess.PIPE, subprocess.PIPE) as process:
            try:
                streams = process.communicate(timeout=DEADLINE_SECONDS)
            finally:
                process.kill()
        stdout, stderr = (stream.decode(errors="replace") for stream in streams)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def run(self, command: list[str], directory: Path) -> subprocess.CompletedProcess[str]:
        """As `attempt`, for a command that must succeed."""
        done = self.attempt(command, directory)
        if done.returncode != 0:
            die(f"status {done.returncode} from `{shlex.join(command):.500}`\n{done.stderr}")
        return done


@contextmanager
def temporary_scratch(as_root: bool) -> Iterator[Scratch]:
    if as_root and os.geteuid() != 0:
        die("--root needs root")
    # Not /tmp: a real home is on a disk, and a sandbox need not make a way to it in its private /tmp.
    with tempfile.TemporaryDirectory(prefix="sandbox-run-scratch.", dir="/var/tmp") as top:
        yield Scratch(Path(top).resolve(), as_root)
