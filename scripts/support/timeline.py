"""Shows where a launch spends its time, from the steps that `sandbox-run -v` prints."""

import re
import statistics
from pathlib import Path

from .host import die
from .scratch import Scratch

# The start of each line that `-v` prints, and the work that ends there.
STEPS = {
    "read the profiles": "read the profiles",
    "started init": "fork init",
    "resolved the policy": "resolve paths and guards",
    "made the run's directory": "make the run's directory and git's copies",
    "planned run": "plan the mounts",
    "sent init its plan": "send the plan",
    "started the command": "mount, confine, fork the spawner, exec",
    "the command has ended": "run the command, end the spawner",
    "cleared up": "check git, clear up, wait for init",
}
REST = "load the program, parse flags, exit"
LINE = re.compile(r"\[ *([\d.]+) ms\] (.*)")


def one_launch(scratch: Scratch, command: list[str], directory: Path) -> dict[str, float]:
    """The milliseconds of each step. The timer takes the whole, so what no step covers is known too."""
    timer = ["sh", "-c", 'echo | "$0" 1 1 "$@"', str(scratch.compile("timer"))]
    done = scratch.run([*timer, *command], directory)
    stamps = LINE.findall(done.stderr)
    times, before = {}, 0.0
    for start, step in STEPS.items():
        stamp = next((float(time) for time, text in stamps if text.startswith(start)), None)
        if stamp is None:
            die(f"-v did not print `{start}`\n{done.stderr}")
        times[step], before = stamp - before, stamp
    return {REST: int(done.stdout) / 1e6 - before} | times


def show(scratch: Scratch, commands: dict[str, list[str]], directory: Path, rounds: int) -> None:
    launches: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            launches[name].append(one_launch(scratch, command, directory))
    width = max(map(len, STEPS.values()))
    print(f"\nWhere a launch's time goes, median ms of {rounds} rounds")
    print(f"  {'':{width}}" + "".join(f"{name:>14}" for name in commands))
    for step in (REST, *STEPS.values()):
        medians = (statistics.median(launch[step] for launch in launches[name]) for name in commands)
        print(f"  {step:{width}}" + "".join(f"{median:14.2f}" for median in medians), flush=True)
