"""Finding the binary."""

import functools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from ._errors import SandboxError

# It is of the version that started the sandbox around us, which another one could not talk to.
INSIDE = "/dev/sandbox-run/bin/sandbox-run"
SITE = Path(__file__).absolute().parent.parent


def is_inside() -> bool:
    return os.path.exists(INSIDE)


def _candidates() -> Iterator[str | Path | None]:
    yield INSIDE
    # The installer has listed where it put the wheel's script, relative to the package.
    for record in SITE.glob("sandbox_run-*.dist-info/RECORD"):
        paths = (line.rsplit(",", 2)[0] for line in record.read_text().splitlines())
        # With `pip install --target`, it has then moved it.
        yield SITE / "bin/sandbox-run"
        yield from (SITE / path for path in paths if path.endswith("bin/sandbox-run"))
    yield shutil.which("sandbox-run")


@functools.cache
def binary() -> str:
    """The path of the `sandbox-run` that this package runs."""
    if chosen := os.environ.get("SANDBOX_RUN_BIN"):
        return os.path.abspath(chosen)
    for path in _candidates():
        if path and os.access(path, os.X_OK):
            return os.path.realpath(path)
    raise SandboxError(
        "cannot find the sandbox-run binary", remedy="install the wheel, or set SANDBOX_RUN_BIN"
    )


def own_code() -> list[str]:
    """Flags that keep a command from changing what this program runs next, as in a project's `.venv`."""
    return [f"--caller={path}" for path in dict.fromkeys([sys.prefix, sys.base_prefix, str(SITE), binary()])]
