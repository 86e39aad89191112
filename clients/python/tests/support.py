import json
import subprocess
import time

from sandbox_run import binary

SECRET = "the-private-key"
ENOENT = "No such file"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def listed(subcommand):
    """The ids in `ps` or `runs`."""
    return [row["id"] for row in json.loads(subprocess.check_output([binary(), subcommand, "--json"]))]


def has_sleeper(sandbox):
    """Whether a `sleep` runs in the sandbox of that name."""
    script = "cat /proc/[0-9]*/comm 2> /dev/null; true"
    return b"sleep" in subprocess.check_output([binary(), "exec", sandbox, "--", "sh", "-c", script]).split()
