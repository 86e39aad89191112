"""What /proc says about processes."""

from contextlib import suppress
from pathlib import Path


def fields(path: Path) -> dict[str, str]:
    """A file of `Name: value` lines, such as `status`."""
    lines = (line.partition(":") for line in path.read_text(errors="replace").splitlines())
    return {name: value.strip() for name, _, value in lines}


def descendants(*ancestors: int) -> dict[int, dict[str, str]]:
    """The `status` of every process below these."""
    everyone = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            everyone[int(path.name)] = fields(path / "status")
    children: dict[int, list[int]] = {}
    for pid, status in everyone.items():
        children.setdefault(int(status["PPid"]), []).append(pid)
    found = list(ancestors)
    for parent in found:
        found += children.get(parent, [])
    return {pid: everyone[pid] for pid in found[len(ancestors) :]}
