import re
import shlex
from pathlib import Path

import manual
import pytest
from typer.main import get_command

from latentcode.cli import app, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "training/README.md"]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def find_commands(page):
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    # Optional arguments, which the manual shows in brackets, are included.
    return [shlex.split(re.sub(r"[][]", "", line), True)[1:] for line in lines if line.startswith("latentcode ")]


def find_anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall("(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / (path or page.name)).exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples_run(page, capsys):
    for example in find_code_blocks(page, "python"):
        exec(example, {})
        assert capsys.readouterr().out


@pytest.mark.parametrize("page", list(filter(find_commands, PAGES)), ids=lambda page: page.name)
def test_documented_commands_exit_with_zero(
    page, tmp_path, monkeypatch, tiny_model_directory, tiny_probe, start_http_server, sandbox
):
    monkeypatch.chdir(tmp_path)
    manual.install_fakes(monkeypatch, tiny_model_directory, tiny_probe)
    reply = "\n".join(f"assert f('{n}') == {n + 1}" for n in range(5, 9))
    endpoint, benchmark = start_http_server(lambda _: (200, {"choices": [{"message": {"content": reply}}]}, {})), None
    for arguments in find_commands(page):
        if benchmark != (
            benchmark := arguments[arguments.index("--tasks") + 1] if "--tasks" in arguments else benchmark or "mbpp"
        ):
            manual.write_samples(benchmark)
        is_parse_only = arguments[0] in ("serve", "mcp") or {"--workers", "--ray", "--vllm"} & set(arguments)
        arguments = [endpoint if argument.startswith("http") else argument for argument in arguments]
        with pytest.raises(SystemExit) as exit_info:
            main(arguments + ["--help"] * bool(is_parse_only))
        assert exit_info.value.code == 0, arguments


def test_readme_matches_demo_output(capsys):
    with pytest.raises(SystemExit):
        main(["demo"])
    [expected], number = find_code_blocks(ROOT / "README.md", "text"), r"0\.\d+"
    stdout, stderr = capsys.readouterr()
    stdout = stdout[stdout.index("Pick:") :][: len(expected)]
    assert "granite-4.0-350m" in stderr.splitlines()[0] and "download" in stderr.splitlines()[0]
    assert re.sub(number, "", stdout) == re.sub(number, "", expected)
    scores = [list(map(float, re.findall(number, text))) for text in (stdout, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=0.02)  # the dtype depends on the device


def test_every_command_is_documented():
    commands = get_command(app).commands
    names = {
        f"{name} {subcommand}".strip()
        for name, group in commands.items()
        for subcommand in getattr(group, "commands", [""])
    }
    assert names <= set(re.findall(r"`([a-z -]+)`", (ROOT / "docs/commands.md").read_text()))


def test_contributing_page_names_only_existing_tests():
    defined = set(re.findall(r"def (test_\w+)", "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))))
    assert set(re.findall(r"`(test_\w+)`", (ROOT / "docs/contributing.md").read_text())) <= defined
