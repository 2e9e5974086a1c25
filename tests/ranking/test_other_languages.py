import json

import pytest

from latentcode import LocalAuthor, Ranker, RunOptions, Sampling, Task, generate
from latentcode.cli import main
from latentcode.probes.activations import encode_program
from latentcode.probes.config import AS_WRITTEN

PROGRAM = "function f(x) {\n  const y = x + 1;\n  return y;\n}"


def test_fenced_replies_are_scored_and_explained_in_their_language(tiny_probe):
    commented = "// c\nfunction f(x)\n{ const y=x+1\n\nreturn y }"
    replies = [f"```js\n{code}\n```" for code in (PROGRAM, commented, PROGRAM[:-1])]
    results = Ranker.load(tiny_probe, device="cpu").rank("Add to x.", replies, explain=True)
    first, second, cut_off = sorted(results, key=lambda result: result.index)
    assert first.score == pytest.approx(second.score, abs=1e-5) and first.to_row()["language"] == "javascript"
    assert (sorted(first.doubts), sorted(second.doubts)) == ([1, 2, 3], [2, 3, 5])
    assert cut_off.rank == 3 and cut_off.reason == "does not parse: line 1: '{' is never closed"


def test_probe_template_names_the_language_without_changing_the_task(engine):
    tokens = encode_program(engine, AS_WRITTEN, Task("t", "Like Python.", language="go"), "x").encoded.tokens
    text = engine.chat.tokenizer.decode(tokens)
    assert "Write Go code" in text and "Like Python." in text and "```go\nx\n```" in text


def test_generation_prefills_the_fence_of_the_requested_language(engine):
    [sample] = generate([Task("t", "Write a Rust function.")], LocalAuthor(engine), sampling=Sampling(max_tokens=2))
    assert sample.row["reply"].startswith("```rust\n") and sample.row["language"] == "rust"


def test_rank_command_says_that_a_language_without_a_grammar_is_plain_text(tiny_probe, tmp_path, capsys):
    (tmp_path / "task.md").write_text("Add to x.")
    (tmp_path / "a.rb").write_text("def f(x)\n  x + 1\nend\n")
    files = [tmp_path / "a.rb", "--spec", tmp_path / "task.md", "--probe", tiny_probe]
    with pytest.raises(SystemExit, match="0"):
        main(["rank", *map(str, files), "--json"])
    stdout, stderr = capsys.readouterr()
    assert "Ruby is ranked as plain text" in stderr
    assert {"language": "ruby", "plain_text": True, "rank": 1}.items() <= json.loads(stdout).items()


def test_run_without_a_toolchain_ranks_as_without_run_and_says_why(tiny_probe, sandbox):
    ranker, task = Ranker.load(tiny_probe, device="cpu"), Task("t", "Add to x.", language="c")
    programs = [f"int f(int x) {{ return x {operator} 1; }}" for operator in "+-"]
    results = ranker.rank(task, programs, run=RunOptions(sandbox))
    assert [result.evidence.terms for result in results] == [
        result.evidence.terms for result in ranker.rank(task, programs)
    ]
    assert "cannot judge" in results[0].evidence.note and results[0].probability is None
