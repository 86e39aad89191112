"""Many idle sandboxes of one user in one checkout: what they hold, and what they cost the next one."""

import json
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import projects
from .footprint import SETTLING_SECONDS, anonymous, mebibytes, switches
from .host import die
from .processes import descendants
from .scratch import Scratch
from .timing import SINGLE, Case, measure, verdict

# What a login gives by default. The kernel holds a user's descriptors in transit to it too.
SOFT_DESCRIPTOR_LIMIT = 1024
PS_TARGET_MS = 1000
KERNEL_MEMORY = ("SUnreclaim", "KernelStack", "PageTables", "Percpu")
# What is ignored and absent gets a placeholder, which all the sandboxes share.
FILES = {"README": "", ".gitignore": ".env\n.envrc\n.claude/\n"}
HIDDEN = "key"


@dataclass(frozen=True)
class Row:
    name: str
    text: str
    value: float = 0


def kernel_mebibytes() -> float:
    return sum(mebibytes(Path("/proc/meminfo"), name) for name in KERNEL_MEMORY)


def for_each(step: Callable[[str], None], names: list[str]) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(step, names))


class Crowd:
    def __init__(self, scratch: Scratch, runner: str) -> None:
        self.scratch, self.runner = scratch, runner
        self.project = projects.checkout(scratch, "crowd", FILES)
        scratch.write(self.project, {HIDDEN: "secret"})
        self.flags = ["--profile=ci", f"--hide={HIDDEN}"]
        self.runners: dict[str, int] = {}

    def ours(self, *words: str) -> list[str]:
        return [self.runner, *words]

    def start(self, name: str) -> None:
        """The sandbox ends with us, also if we are killed."""
        start = self.ours("start", "--json", f"--name={name}", f"--owner={os.getpid()}", *self.flags)
        done = self.scratch.run(["prlimit", f"--nofile={SOFT_DESCRIPTOR_LIMIT}:", *start], self.project)
        self.runners[name] = json.loads(done.stdout)["pid"]

    def stop(self, name: str) -> None:
        self.scratch.run(self.ours("stop", name), self.project)
        del self.runners[name]

    def processes(self) -> list[Path]:
        pids = [*self.runners.values(), *descendants(*self.runners.values())]
        return [Path(f"/proc/{pid}") for pid in pids]

    def holdings(self, seconds: int, kernel_before: float) -> list[Row]:
        time.sleep(SETTLING_SECONDS)
        own, count = self.processes(), len(self.runners)
        kernel = kernel_mebibytes() - kernel_before
        before = sum(switches(own).values())
        time.sleep(seconds)
        wake_ups = sum(switches(own).values()) - before
        rows = [
            Row(f"wake-ups in {seconds} s", str(wake_ups), wake_ups),
            Row("processes, each", f"{len(own) / count:.1f}"),
            Row("anonymous MiB, each", f"{sum(map(anonymous, own)) / count:.2f}"),
            # It is the whole host's, in which one sandbox's share is lost in the noise.
            Row("kernel MiB, each", f"{kernel / count:.2f}" if count > 1 else "-"),
        ]
        # Only root may list the descriptors of an untraceable process.
        with suppress(PermissionError):
            held = [os.readlink(descriptor) for process in own for descriptor in (process / "fd").iterdir()]
            rows.append(Row("descriptors, each", f"{len(held) / count:.1f}"))
            mounts = (own[-1] / "mountinfo").read_text().count("\n")
            rows.append(Row("mounts, each", str(mounts)))
            rows.append(Row("pipes, in all", str(len({name for name in held if name.startswith("pipe:")}))))
            rows.append(Row("inotify instances, in all", str(held.count("anon_inode:inotify"))))
        return rows

    def times(self, rounds: int) -> list[Row]:
        listed = json.loads(self.scratch.run(self.ours("ps", "--json"), self.project).stdout)
        if len(listed) != len(self.runners):
            die(f"`ps` lists {len(listed)} of {len(self.runners)} sandboxes")
        # Apart, because it leaves every cache of the processor's cold.
        ps = [Case("ps", self.ours("ps"), self.project)]
        cases = [
            Case("launch", self.ours(*self.flags, "--", "/bin/true"), self.project),
            Case("exec", self.ours("exec", next(iter(self.runners)), "--", "/bin/true"), self.project),
        ]
        samples = measure(self.scratch, ps, rounds, SINGLE) | measure(self.scratch, cases, 5 * rounds, SINGLE)
        for _ in range(rounds):
            for name, step in (("start", self.start), ("stop", self.stop)):
                began = time.monotonic()
                step("one-more")
                samples.setdefault(name, []).append(1000 * (time.monotonic() - began))
        medians = {name: statistics.median(times) for name, times in samples.items()}
        return [Row(f"{name}, ms", f"{median:.1f}", median) for name, median in medians.items()]

    def guard_again(self) -> Row:
        """The host replaces the hidden file. Each sandbox must cover the new one."""
        self.scratch.write(self.project, {"new": "other"})
        time.sleep(SETTLING_SECONDS)
        own = self.processes()
        before = sum(map(processor_milliseconds, own))
        (self.project / "new").rename(self.project / HIDDEN)
        time.sleep(SETTLING_SECONDS + len(self.runners) / 500)
        used = sum(map(processor_milliseconds, own)) - before
        for_each(self.check_guard, list(self.runners))
        return Row("processor ms to renew a guard in all", f"{used:.1f}")

    def check_guard(self, name: str) -> None:
        denied = self.scratch.attempt(self.ours("exec", name, "--", "cat", HIDDEN), self.project)
        if "Permission denied" not in denied.stderr:
            die(f"sandbox {name} has lost its guard: {denied.stdout}{denied.stderr}")


def processor_milliseconds(process: Path) -> float:
    return int((process / "schedstat").read_text().split()[0]) / 1e6


def measure_crowds(scratch: Scratch, runner: str, sizes: tuple[int, ...], seconds: int, rounds: int) -> None:
    crowd, kernel_before, columns = Crowd(scratch, runner), kernel_mebibytes(), {}
    try:
        for size in (1, *sizes):
            for_each(crowd.start, [f"box-{index}" for index in range(len(crowd.runners), size)])
            holdings = crowd.holdings(seconds, kernel_before)
            columns[size] = [*holdings, *crowd.times(rounds), crowd.guard_again()]
        print_table(columns)
    finally:
        for_each(crowd.stop, list(crowd.runners))


def print_table(columns: dict[int, list[Row]]) -> None:
    width = max(len(row.name) for row in columns[1])
    print(f"\nIdle sandboxes in one checkout\n  {'':{width}}" + "".join(f"{size:9,}" for size in columns))
    for rows in zip(*columns.values(), strict=True):
        name, first, last = rows[0].name, rows[0].value, rows[-1].value
        note = f"{last / first:.2f} x beside one" if first else ""
        if name.startswith("wake-ups"):
            note = verdict("none", not any(row.value for row in rows))
        elif name.startswith("ps"):
            note = verdict(f"under {PS_TARGET_MS:,}", last < PS_TARGET_MS)
        print(f"  {name:{width}}{''.join(f'{row.text:>9}' for row in rows)}  {note}".rstrip(), flush=True)
