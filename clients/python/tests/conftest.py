"""Every test has a home and a project of its own. scripts/test-python runs them, on the installed wheel."""

import os

import pytest
from support import SECRET, listed


def furnish(top, patch):
    home, project = top / "home", top / "home/project"
    (home / ".ssh").mkdir(parents=True)
    (home / ".ssh/id_ed25519").write_text(SECRET)
    project.mkdir()
    (project / "README").write_text("hello\n")
    patch.setenv("HOME", str(home))
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        patch.delenv(name)
    patch.chdir(project)
    return project


@pytest.fixture(scope="session", autouse=True)
def shared_project(tmp_path_factory):
    """For the frameworks' own suites, whose fixtures outlast a test."""
    with pytest.MonkeyPatch.context() as patch:
        yield furnish(tmp_path_factory.mktemp("shared"), patch)


@pytest.fixture
def project(tmp_path, monkeypatch):
    yield furnish(tmp_path, monkeypatch)
    assert listed("ps") == [], "a sandbox was left running"


@pytest.fixture
def home(project):
    return project.parent


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return no_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return no_skip_in_ci((yield))


def no_skip_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report
