"""The SDK with its own Claude Code, in a network namespace whose only server is a scripted model."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ENOENT, SECRET, eventually, listed

MODEL = Path(__file__).parents[3] / "tests/fixtures/scripted_model.py"
PROGRAM = """
import asyncio, json, os, sys
from claude_agent_sdk import ClaudeAgentOptions, query
from sandbox_run.claude_agent_sdk import cli_path

async def main():
    print(os.getpid(), flush=True)
    options = ClaudeAgentOptions(
        cli_path=cli_path(**json.loads(sys.argv[1])),
        cwd="project",
        allowed_tools=["Read", "Edit", "Bash"],
        system_prompt="$(touch made) `touch made` '",
        env={"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_BASE_URL": "http://127.0.0.1:8080"},
    )
    async for message in query(prompt="Say goodbye", options=options):
        last = message
    print(last.result)

asyncio.run(main())
"""


def start(calls, home, options):
    calls = json.dumps([{"name": name, "input": arguments} for name, arguments in calls])
    unshare = ["unshare", "--net", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
    command = [*unshare, sys.executable, MODEL, calls, sys.executable, "-c", PROGRAM, json.dumps(options)]
    return subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("granted", [[], [".ssh"]])
def test_an_agent_edits_the_project_and_reads_a_key_only_if_granted(project, home, granted):
    calls = [
        ("Read", {"file_path": f"{project}/README"}),
        ("Edit", {"file_path": f"{project}/README", "old_string": "hello", "new_string": "goodbye"}),
        ("Read", {"file_path": f"{home}/.ssh/id_ed25519"}),
        ("Bash", {"command": "printenv ODD > answer; cat ~/.ssh/id_ed25519"}),
    ]
    odd = "$(touch made)\nEND\n`touch made` \\ é"
    with start(calls, home, {"home": {"read": granted}, "env": {"set": {"ODD": odd}}}) as program:
        output = program.communicate(timeout=300)[0]
    *_, by_tool, by_shell = map(str, json.loads(output.partition("finished: ")[2]))
    assert ((project / "README").read_text(), (project / "answer").read_text()) == ("goodbye\n", f"{odd}\n")
    assert (SECRET in by_tool, SECRET in by_shell) == (bool(granted), bool(granted))
    assert granted or ("does not exist" in by_tool and ENOENT in by_shell)
    assert not list(home.rglob("made"))


def test_claude_ends_with_the_program_that_is_killed(project, home):
    calls = [("Bash", {"command": "echo work > /tmp/notes; touch started; tail -f /dev/null"})]
    with start(calls, home, {"name": "agent"}) as program:
        pid = int(program.stdout.readline())
        eventually((project / "started").exists)
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: listed("runs") == ["agent"] and not listed("ps"))
