"""The side of scripts/bench-python that runs as the caller. Usage: ROUNDS COUNT BUBBLEWRAP_ARGUMENT...

Prints the times as a line of JSON. Then it prints a line after it has opened COUNT sandboxes of each kind, and
waits for one before it goes on.
"""

import asyncio
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from sandbox_run import AsyncSandbox, Sandbox

TRUE = ["/bin/true"]


def cycle(profile: str) -> None:
    with Sandbox(profile=profile) as box:
        box.exec(TRUE, check=True)


async def cycle_async() -> None:
    async with AsyncSandbox(profile="ci") as box:
        await box.exec(TRUE, check=True)


def times(rounds: int, bubblewrap: list[str]) -> dict[str, list[float]]:
    loop = asyncio.new_event_loop()
    with Sandbox(profile="ci") as box:
        cases: dict[str, Callable[[], object]] = {
            "bubblewrap": lambda: subprocess.run([*bubblewrap, *TRUE], capture_output=True, check=True),
            "open, exec, close: ci": lambda: cycle("ci"),
            "open, exec, close: dev": lambda: cycle("dev"),
            "open, exec, close: ci, asyncio": lambda: loop.run_until_complete(cycle_async()),
            "exec alone": lambda: box.exec(TRUE, check=True),
            "write alone": lambda: box.write("/var/tmp/file", "text"),
        }
        samples: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(rounds + 2):
            # The kernel frees namespaces in the background, at the cost of whichever case is next.
            for name in random.sample(list(cases), len(cases)):
                began = time.perf_counter()
                cases[name]()
                samples[name].append(1000 * (time.perf_counter() - began))
    return {name: taken[2:] for name, taken in samples.items()}


def main() -> None:
    rounds, count, *bubblewrap = sys.argv[1:]
    print(json.dumps(times(int(rounds), bubblewrap)), flush=True)
    for events in False, True:
        input()
        with ExitStack() as stack:
            for _ in range(int(count)):
                stack.enter_context(Sandbox(profile="ci", events=events)).exec(TRUE, check=True)
            print(flush=True)
            input()


if __name__ == "__main__":
    main()
