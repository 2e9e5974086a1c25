import random
import re
import textwrap

import pytest

from latentcode import InputError, Patch, rank_patches
from latentcode.patches.candidates import compute_changes, load_candidate
from latentcode.patches.repository import Repository


def apply_candidate(project, source):
    base = Repository(project.root).load_base(None)
    return {path: file and file.data for path, file in compute_changes(load_candidate(source, base), base).items()}


def encode_files(files):
    return {path: text.encode() if isinstance(text, str) else text for path, text in files.items()}


def remove_git_header(diff):
    return diff[diff.index("--- ") :]


def create_new_file_diff(path):
    return f"diff --git a/{path} b/{path}\nnew file mode 100644\n--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+x = 1\n"


DIFF_FORMS = {
    "git": lambda diff: diff,
    "plain": remove_git_header,
    "no prefix": lambda diff: re.sub(r" [ab]/", " ", diff),
    "mnemonic prefix": lambda diff: diff.replace(" a/", " i/").replace(" b/", " w/"),
    "other directories": lambda diff: remove_git_header(diff).replace(" a/", " old/").replace(" b/", " new/"),
    "absolute paths": lambda diff: re.sub(r" [ab]/", " /testbed/", remove_git_header(diff)),
    "backup name": lambda diff: remove_git_header(diff).replace(".py\n", ".py.orig\t2026-01-01 10:00:00\n", 1),
    "fenced reply": lambda diff: f"I fixed it:\n\n```diff\n{diff}```\n- It now divides exactly.\n",
    "unfenced reply": lambda diff: f"I fixed it:\n\n{diff}\n- It now divides exactly.\n",
    "indented fence": lambda diff: "1. Apply:\n" + textwrap.indent(f"```diff\n{diff}```\n", "   "),
    "draft in reasoning": lambda diff: f"<think>\n{diff.replace('x / 2', 'x')}</think>\n```diff\n{diff}```",
    "CRLF and BOM": lambda diff: "\ufeff" + diff.replace("\n", "\r\n"),
    "no final newline": str.rstrip,
    "stripped blank lines": lambda diff: diff.replace("\n \n", "\n\n"),
    "counts too small": lambda diff: re.sub("@@.*@@", "@@ -3,1 +3,1 @@", diff),
    "counts too large": lambda diff: re.sub("@@.*@@", "@@ -30,9 +30,9 @@", diff),
    "no line numbers": lambda diff: re.sub("@@.*@@", "@@ ... @@", diff),
    "mail": lambda diff: f"From 1 Mon Sep 17\nSubject: Fix\n\n---\n core.py | 2 +-\n\n{diff}-- \n2.39.5\n",
}


@pytest.mark.parametrize("form", DIFF_FORMS)
def test_every_form_of_a_diff_gives_the_same_change(project, form):
    diff = DIFF_FORMS[form](project.create_diff(project.fixed))
    assert apply_candidate(project, Patch("a", diff)) == encode_files(project.fixed)


def test_new_deleted_renamed_and_binary_files_match_git(project, tmp_path):
    image = b"\0" + random.Random(0).randbytes(5000)
    base = {"old name.py": "x = 1\n" * 9, "gone.txt": "-- a\n++ b", "a.png": image, "dos.txt": "a\r\nb\r\n"}
    project.commit_files(base | {"latin.txt": b"caf\xe9\n", "end.txt": "a"})
    files = {
        "old name.py": None,
        "néw name.py": "x = 1\n" * 9 + "y = 2\n",
        "gone.txt": None,
        "a.png": image[:99] + b"edit" + image[99:],
        "b.png": b"\0\1\2",
        "empty file": "",
        "dos.txt": "a\r\nc\r\n",
        "latin.txt": b"th\xe9\n",
        "end.txt": "a\n```\n<think>",
    }
    diff = project.create_diff(files)
    assert "rename from" in diff and "\ndelta " in diff and "\nliteral " in diff
    (tmp_path / "a.patch").write_bytes(diff.encode(errors="surrogateescape"))
    assert apply_candidate(project, tmp_path / "a.patch") == encode_files(files)


@pytest.mark.parametrize("context", [0, 1, 3])
def test_random_edits_of_repetitive_files_match_git(project, context):
    generator = random.Random(context)

    def create_files():
        return {f"{n}.txt": "\n".join(generator.choices(["a", "b", "", "-- c", "++ d"], k=20)) for n in range(40)}

    project.commit_files(create_files())
    files = create_files()
    assert apply_candidate(project, Patch("a", project.create_diff(files, f"-U{context}"))) == encode_files(files)


def test_lf_diff_keeps_the_line_endings_of_a_crlf_file(project):
    diff = project.create_diff(project.fixed)
    project.commit_files({project.core_path: project.core.replace("\n", "\r\n")})
    expected = project.fixed[project.core_path].replace("\n", "\r\n").encode()
    assert apply_candidate(project, Patch("a", diff)) == {project.core_path: expected}


@pytest.mark.parametrize(
    ("diff", "reason"),
    [
        ("I could not fix it.", "no unified diff"),
        ("--- a/src/calc/core.py\n+++ b/src/calc/core.py\n@@ -1 +1 @@\n-other\n+line\n", "hunk 1 does not match"),
        ("--- a/missing.py\n+++ b/missing.py\n@@ -1 +1 @@\n-a\n+b\n", "missing.py: no such file"),
        (create_new_file_diff("src/calc/core.py"), "already exists"),
        (create_new_file_diff("src/calc"), "is a directory"),
        (create_new_file_diff("../outside.py"), "outside the repository"),
        (create_new_file_diff(".git/config"), "outside the repository"),
        (create_new_file_diff("link").replace("100644", "120000") + create_new_file_diff("link/a"), "symbolic link"),
        ("diff --git a/i b/i\nnew file mode 100644\nBinary files /dev/null and b/i differ\n", "git diff --binary"),
    ],
)
def test_patch_that_does_not_apply_comes_last_with_the_reason(project, diff, reason):
    patches = [Patch("bad", diff), Patch("good", project.create_diff(project.fixed))]
    first, last = rank_patches("Fix halve.", patches, ranker=None, repo=project.root).patches
    assert (first.name, last.rank, last.failure) == ("good", 2, "does not apply") and reason in last.reason


def test_branch_contributes_only_its_changes_since_the_merge_base(project):
    project.run_git("checkout", "-qb", "agent/fix")
    project.commit_files(project.fixed)
    project.run_git("checkout", "-q", "main")
    project.commit_files({"later.py": "", project.core_path: "import os\n" + project.core})
    expected = "import os\n" + project.fixed[project.core_path]
    assert apply_candidate(project, "agent/fix") == {project.core_path: expected.encode()}


def test_worktree_includes_uncommitted_and_untracked_files_but_not_ignored_ones(project, tmp_path):
    project.commit_files({".gitignore": "*.log\n"})
    project.run_git("worktree", "add", "-q", tmp_path / "worktree")
    files = project.fixed | {"new.py": "x = 1\n", "tests/test_core.py": None}
    project.write_files(files | {"run.log": "x", "src/calc/__pycache__/core.pyc": "x"}, tmp_path / "worktree")
    assert apply_candidate(project, tmp_path / "worktree") == encode_files(files)


def test_ranking_changes_nothing_in_the_repository_and_runs_none_of_its_configuration(project, tmp_path, sandbox):
    project.commit_files({".gitattributes": "* filter=log diff=log\n"})
    patch, marker, script = Patch("a", project.create_diff(project.fixed)), tmp_path / "marker", tmp_path / "log.sh"
    project.run_git("worktree", "add", "-q", tmp_path / "worktree")
    project.write_files(project.broken, tmp_path / "worktree")
    script.write_text(f"#!/bin/sh\ntouch {marker}\n")
    script.chmod(0o755)
    for key in ("core.fsmonitor", "filter.log.clean", "filter.log.smudge", "diff.log.textconv", "core.pager"):
        project.run_git("config", key, script)

    def list_file_states():
        return {path: path.lstat().st_ctime_ns for path in tmp_path.rglob("*")}

    before, candidates = list_file_states(), [tmp_path / "worktree", "main", patch]
    ranking = rank_patches("Fix halve.", candidates, ranker=None, repo=project.root, sandbox=sandbox)
    assert [patch.index for patch in ranking.patches] == [2, 0, 1]
    assert list_file_states() == before and not marker.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"patches": ["nothing"]}, "no such file, directory or revision"), ({"base": "--all"}, "is not a commit")],
)
def test_unknown_revision_is_an_input_error(project, arguments, message):
    with pytest.raises(InputError, match=message):
        rank_patches("Fix halve.", ranker=None, repo=project.root, **{"patches": ["main"], **arguments})
