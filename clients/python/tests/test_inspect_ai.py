import os
import subprocess
import sys

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *
from support import ENOENT, SECRET, listed

from sandbox_run.inspect_ai import SandboxRunEnvironment, sandbox_run

# Each makes an account with `adduser`, and then acts as that user. A sandbox has only its caller's.
NEEDS_ANOTHER_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in NEEDS_ANOTHER_USER:
        # Root is let in as root, and cannot make an account there.
        refusal = AssertionError if os.geteuid() == 0 else SandboxUserUnsupportedError
        request.applymarker(pytest.mark.xfail(reason="it needs another user", raises=refusal, strict=True))
    environments = await SandboxRunEnvironment.sample_init("check", None, {})
    yield environments["default"]
    await SandboxRunEnvironment.sample_cleanup("check", None, environments, False)


def test_the_self_check_is_whole():
    assert len(self_check.__all__) == 50


def results_of(calls, sandbox, **sample):
    """Evaluates one sample with a model that makes these calls. Returns what each gave, and the log."""
    turns = [ModelOutput.for_tool_call("mockllm/model", name, arguments) for name, arguments in calls]
    turns.append(ModelOutput.from_content("mockllm/model", "done"))
    for turn in turns:
        # Or the mock counts tokens, with a vocabulary that it downloads.
        turn.usage = ModelUsage()
    solver = [use_tools(bash(), text_editor()), generate()]
    task = inspect_ai.Task([Sample("Say goodbye", **sample)], solver=solver, sandbox=sandbox)
    model = get_model("mockllm/model", custom_outputs=turns)
    [log] = inspect_ai.eval(task, model, display="none", log_dir=os.path.expanduser("~/logs"))
    assert log.status == "success", log.error
    return [f"{said.text}{said.error or ''}" for said in log.samples[0].messages if said.role == "tool"], log


@pytest.mark.parametrize("granted", [[], [".ssh"]])
def test_an_agent_edits_the_project_and_reads_a_key_only_if_granted(project, home, granted):
    edit = {"command": "str_replace", "path": f"{project}/README", "old_str": "hello", "new_str": "goodbye"}
    calls = [
        ("text_editor", edit),
        ("text_editor", {"command": "view", "path": f"{home}/.ssh/id_ed25519"}),
        ("bash", {"command": "echo 42 > answer; cat ~/.ssh/id_ed25519"}),
    ]
    sandbox = sandbox_run(working_dir=project, home={"read": granted})
    (edited, by_tool, by_shell), log = results_of(calls, sandbox)
    assert ((project / "README").read_text(), (project / "answer").read_text()) == ("goodbye\n", "42\n"), (
        edited
    )
    assert (SECRET in by_tool, SECRET in by_shell) == (bool(granted), bool(granted))
    assert granted or ("does not exist" in by_tool and ENOENT in by_shell)
    assert read_eval_log(log.location).eval.sandbox == sandbox


def test_by_default_a_sample_has_a_new_directory_that_is_removed(project):
    script = f"pwd; cat given {project}/README; mkdir -p a/b /tmp/c; touch /tmp/c/d; chmod 0 a"
    [output], _ = results_of([("bash", {"command": script})], "sandbox-run", files={"given": "by the sample"})
    [directory] = [line for line in output.splitlines() if "sandbox-run-work-" in line]
    assert "by the sample" in output and ENOENT in output
    assert not os.path.exists(directory) and listed("runs") == []


def test_inspect_finds_it_without_an_import(project):
    code = (
        "from inspect_ai.util._sandbox.registry import registry_find_sandboxenv as find; find('sandbox-run')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_missing_directory_is_the_commands_failure(sandbox_env):
    result = await sandbox_env.exec(["true"], cwd="missing")
    assert not result.success and "missing" in result.stderr
