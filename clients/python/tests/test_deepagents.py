import asyncio
import sys

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_tests.integration_tests import sandboxes
from support import ENOENT, SECRET, eventually, has_sleeper

from sandbox_run.deepagents import SandboxRunBackend

# These expect the opposite of what deepagents' BackendProtocol requires, and its BaseSandbox does.
RELATIVE = "it expects relative paths from glob, which would get past the agent's deny rules"
OUTDATED = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "it expects glob to match directories, and the protocol says never",
    "test_write_existing_file_fails": "it expects write to refuse a file that exists, and write_file replaces it",
}


class TestStandard(sandboxes.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        # The suite runs `python`, and Debian has only `python3`.
        with SandboxRunBackend(paths={"read": [sys.prefix]}, env={"path": [f"{sys.prefix}/bin"]}) as backend:
            yield backend

    @pytest.fixture(autouse=True)
    def expect_the_outdated_to_fail(self, request):
        if reason := OUTDATED.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


def test_the_standard_suite_is_whole():
    assert len([name for name in vars(sandboxes.SandboxIntegrationTests) if name.startswith("test_")]) == 85


def test_what_the_outdated_tests_cover_works_as_the_protocol_says(project):
    with SandboxRunBackend() as backend:
        for name in "a1.txt", "a22.txt", ".hidden", "directory/b.py", "README":
            assert backend.write(f"{project}/{name}", "new").error is None
        for pattern, names in {
            "*.txt": {"a1.txt", "a22.txt"},
            "a?.txt": {"a1.txt"},
            "a[1-2].txt": {"a1.txt"},
            ".*": {".hidden"},
            "*": {"a1.txt", "a22.txt", "directory/b.py", "README"},
        }.items():
            found = {match["path"] for match in backend.glob(pattern, str(project)).matches}
            assert found == {f"{project}/{name}" for name in names}
    assert (project / "README").read_text() == "new"


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


@pytest.mark.parametrize("granted", [[], [".ssh"]])
def test_an_agent_edits_the_project_and_reads_a_key_only_if_granted(project, home, granted):
    calls = [
        ("edit_file", {"file_path": f"{project}/README", "old_string": "hello", "new_string": "goodbye"}),
        ("write_file", {"file_path": f"{project}/new/answer", "content": "42"}),
        ("read_file", {"file_path": f"{home}/.ssh/id_ed25519"}),
        ("execute", {"command": "cat ~/.ssh/id_ed25519"}),
    ]
    turns = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls]
    with SandboxRunBackend(home={"read": granted}) as backend:
        agent = create_deep_agent(ScriptedModel(messages=iter([*turns, "done"])), backend=backend)
        messages = agent.invoke({"messages": "Say goodbye"})["messages"]
    *_, by_tool, by_shell = (message.text for message in messages if isinstance(message, ToolMessage))
    assert ((project / "README").read_text(), (project / "new/answer").read_text()) == ("goodbye\n", "42")
    assert (SECRET in by_tool, SECRET in by_shell) == (bool(granted), bool(granted))
    assert granted or ("not_found" in by_tool and ENOENT in by_shell)


async def test_long_scripts_timeouts_and_cancelling(project):
    with SandboxRunBackend() as backend:
        assert backend.execute("echo 1; echo 2 >&2; echo 3").output == "1\n2\n3\n"
        assert backend.execute(f"wc -c <<'END'\n{'x' * 300_000}\nEND").output == "300001\n"
        late = backend.execute("sleep 600", timeout=1)
        assert late.exit_code == 124 and "timed out" in late.output
        task = asyncio.create_task(backend.aexecute("sleep 600"))
        await asyncio.to_thread(eventually, lambda: has_sleeper(backend.id))
        task.cancel()
        await asyncio.wait([task])
        eventually(lambda: not has_sleeper(backend.id))
