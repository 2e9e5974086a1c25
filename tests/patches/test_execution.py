import pytest

from latentcode import InputError, Patch, rank_patches
from latentcode.patches import execution

SKIP_ALL = "def pytest_collection_modifyitems(items):\n    items[0].obj = lambda: None\n"


def create_test(condition, imports="*"):
    return f"from calc.core import {imports}\n\n\ndef test_new():\n    assert {condition}\n"


@pytest.fixture
def rank_changes(project, sandbox):
    def rank_with_tests(test_command=None, task="Fix halve.", **changes):
        patches = [Patch(name, project.create_diff(files)) for name, files in changes.items()]
        return rank_patches(task, patches, ranker=None, repo=project.root, sandbox=sandbox, test_command=test_command)

    return rank_with_tests


def get_broken_counts(ranking):
    return {patch.name: patch.tests.broken_count for patch in ranking.patches}


def test_deleting_weakening_or_deselecting_a_test_gains_nothing(project, rank_changes):
    evasions = {
        "deleted": {"tests/test_core.py": None},
        "weakened": {"tests/test_core.py": "def test_add():\n    pass\n"},
        "conftest": {"conftest.py": SKIP_ALL},
        "configured": {"pytest.ini": "[pytest]\naddopts = -p plugin\n", "plugin.py": SKIP_ALL},
    }
    ranking = rank_changes(**{name: project.broken | files for name, files in evasions.items()}, fixed=project.fixed)
    assert ranking.patches[0].name == "fixed" and ranking.caution is None
    assert get_broken_counts(ranking) == {"fixed": 0, **dict.fromkeys(evasions, 1)}


def test_tests_under_a_configured_name_are_restored(project, rank_changes):
    configuration = "[pytest]\npython_files = check_*.py\n"
    project.commit_files({"pytest.ini": configuration, "check_add.py": create_test("add(1, 2) == 3")})
    assert get_broken_counts(rank_changes(a=project.broken | {"check_add.py": create_test("True")})) == {"a": 1}


@pytest.mark.parametrize("test_command", [None, "python -m pytest -x tests/test_core.py"])
def test_new_tests_run_against_every_patch(project, rank_changes, test_command):
    ranking = rank_changes(
        test_command,
        partial={project.core_path: project.core.replace("x // 2", "abs(x) / 2")},
        author=project.fixed | {"tests/test_new.py": create_test("halve(-1) == -0.5")},
    )
    (test,) = ranking.list_notable_tests()
    assert (test.author, test.base_outcome, test.outcomes) == (1, "fail", {0: "fail", 1: "pass"})
    assert ranking.patches[0].name == "author" and "0.5" in test.messages[0]


def test_majority_outweighs_a_wrong_test(project, rank_changes):
    wrong = {project.core_path: project.core.replace("x // 2", "abs(x) / 2")}
    ranking = rank_changes(
        wrong=wrong | {"tests/test_new.py": create_test("halve(-1) == 0.5")},
        right=project.fixed | {"tests/test_new.py": create_test("halve(-1) == -0.5")},
        untested=project.fixed,
    )
    assert ranking.patches[-1].name == "wrong" and "do not separate the first 2" in ranking.caution


@pytest.mark.parametrize(("task", "expected"), [("Fix halve.", "n/a"), ("Add divide().", "fail")])
def test_missing_name_counts_only_if_the_task_mentions_it(project, rank_changes, task, expected):
    author = {project.core_path: project.core + "divide = 1\n", "tests/test_new.py": create_test("divide", "divide")}
    (test,) = rank_changes(task=task, author=author, other=project.fixed).list_notable_tests()
    assert test.outcomes == {0: "pass", 1: expected}


def test_base_test_that_cannot_be_imported_counts_as_fixed(project, rank_changes):
    project.commit_files({"tests/test_divide.py": create_test("divide == 1", "divide")})
    ranking = rank_changes(**{f"n{n}": {project.core_path: project.core + f"divide = {n}\n"} for n in (2, 1)})
    assert [(patch.name, patch.tests.fixed_count) for patch in ranking.patches] == [("n1", 1), ("n2", 0)]


def test_hang_or_early_exit_fails_only_its_own_suite(project, rank_changes, monkeypatch):
    monkeypatch.setattr(execution, "MIN_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(execution, "TIMEOUT_FACTOR", 0)
    ranking = rank_changes(
        hangs={project.core_path: project.core.replace("return a + b", "while True: pass")},
        exits={project.core_path: "import os\nos._exit(0)\n"},
        fixed=project.fixed | {"tests/test_new.py": create_test("halve(2) == 1")},
    )
    base_test, new_test = ranking.tests
    assert get_broken_counts(ranking) == {"fixed": 0, "hangs": 1, "exits": 1}
    assert "CPU time" in base_test.messages[0] and new_test.outcomes[0] == "pass"


def test_copy_is_imported_in_place_of_an_installed_package(project, rank_changes):
    test = "import yaml\n\n\ndef test_copy():\n    assert yaml.VALUE\n"
    package = {"src/yaml/__init__.py": "VALUE = 1\n", "tests/test_yaml.py": test}
    project.commit_files(package)
    assert get_broken_counts(rank_changes(a={"src/yaml/__init__.py": "VALUE = 0\n"})) == {"a": 1}


def test_ignored_module_of_a_package_is_copied(project, rank_changes):
    project.commit_files({".gitignore": "_version.py\n", "src/calc/__init__.py": "from . import _version\n"})
    project.write_files({"src/calc/_version.py": ""})
    assert get_broken_counts(rank_changes(a=project.broken)) == {"a": 1}


def test_command_without_a_report_is_judged_by_exit_status_and_its_script_is_restored(project, rank_changes):
    project.commit_files({"run.sh": "python -c 'from calc.core import add; assert add(1, 2) == 3'\n"})
    ranking = rank_changes("sh run.sh", broken=project.broken | {"run.sh": "true\n"}, fixed=project.fixed)
    assert get_broken_counts(ranking) == {"fixed": 0, "broken": 1}


def test_patch_cannot_write_outside_its_copy(project, rank_changes, tmp_path):
    ranking = rank_changes(a={project.core_path: f"open({str(tmp_path / 'marker')!r}, 'w')\n" + project.core})
    assert "PermissionError" in ranking.tests[0].messages[0] and not (tmp_path / "marker").exists()
    assert "breaks 1" in ranking.caution


@pytest.mark.parametrize(
    ("files", "test_command"),
    [({"conftest.py": "import absent"}, None), ({"tests/test_core.py": "import absent"}, None), ({"a": ""}, "absent")],
)
def test_unusable_tests_are_an_error_and_not_a_verdict(project, rank_changes, files, test_command):
    project.commit_files(files)
    with pytest.raises(InputError, match=r"cannot run in the sandbox.*absent"):
        rank_changes(test_command, a=project.fixed)


def test_repository_without_tests_is_ranked_by_the_new_tests(project, rank_changes):
    project.commit_files({"tests/test_core.py": None})
    ranking = rank_changes(a=project.broken, b=project.fixed | {"test_new.py": create_test("add(1, 1) == 2")})
    assert ranking.patches[0].name == "b" and ranking.caution is None
