import pytest

from latentcode import Patch, Ranker, rank_patches
from latentcode.patches.excerpts import MAX_EXCERPT_CHARACTERS
from latentcode.patches.layout import Layout
from latentcode.patches.repository import Repository

FILLER = "".join(f"    step_{number}()\n" for number in range(8))


def rank_changes(project, *changes, ranker=None):
    patches = [Patch(str(index), project.create_diff(files)) for index, files in enumerate(changes)]
    return rank_patches("Fix halve.", patches, ranker=ranker, repo=project.root).patches


@pytest.mark.parametrize(
    ("path", "template"),
    [("a.py", "def {name}(\n    x,\n):\n{body}\n"), ("a.js", "export function {name}(x) {{\n{body}}}\n\n")],
)
def test_excerpt_has_the_whole_enclosing_function_and_no_other(project, path, template):
    bodies = {"before": FILLER, "target": f"{FILLER}    old()\n{FILLER}    last()\n", "after": FILLER}
    code = "".join(template.format(name=name, body=body) for name, body in bodies.items())
    project.commit_files({path: code})
    (patch,) = rank_changes(project, {path: code.replace("old", "new")})
    assert all(text in patch.excerpt for text in ("target(", "-    old()\n+    new()", "last()"))
    assert "before" not in patch.excerpt and "after" not in patch.excerpt


def test_scratch_scripts_tests_and_generated_files_change_neither_excerpt_nor_score(project, tiny_probe):
    paths = ("reproduce_issue.py", "run_it.py", "src/debug.py", "tests/test_new.py", "uv.lock", "NOTES.md")
    extras = dict.fromkeys(paths, "x = 1\n") | {"src/calc/schema.py": "# @generated\nx = 1\n"}
    first, second = rank_changes(project, project.fixed, project.fixed | extras, ranker=Ranker.load(tiny_probe))
    assert first.excerpt == second.excerpt and first.score == second.score is not None


def test_new_module_is_read_when_the_change_imports_it(project):
    (patch,) = rank_changes(project, {project.core_path: "import check\n" + project.core, "check.py": "x = 1\n"})
    assert patch.paths == (project.core_path, "check.py")


def test_long_change_is_cut_and_says_so(project):
    (patch,) = rank_changes(project, {project.core_path: project.core + FILLER * 99})
    assert patch.is_truncated and len(patch.excerpt) <= MAX_EXCERPT_CHARACTERS


def test_unusable_patches_follow_usable_ones_in_order_of_severity(project):
    patches = rank_changes(project, {}, {project.core_path: "def add(:"}, {"README.md": "Fixed."}, project.fixed)
    assert [patch.failure for patch in patches] == [None, "changes no source file", "does not parse", "empty"]


def test_library_modules_named_like_tests_are_source(project):
    project.commit_files({"web/test/client.py": "", "web/test_utils.py": "def create_client(): ...\n"})
    layout = Layout(Repository(project.root).load_base(None))
    assert layout.get_role("web/test/client.py") == layout.get_role("web/test_utils.py") == "source"
