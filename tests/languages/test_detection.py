import pytest

from latentcode import Sample, Task
from latentcode.errors import InputError
from latentcode.languages import get_language
from latentcode.languages.detection import assign_languages, assign_task_language


def detect_language(texts=("",), paths=(), prompt="Add two numbers."):
    task = Task("t", prompt)
    rows = [{"path": path} for path in paths] or [{}] * len(texts)
    samples = assign_languages([Sample(task, texts[index % len(texts)], row=row) for index, row in enumerate(rows)])
    return get_language(samples[0].task).name


@pytest.mark.parametrize(
    ("paths", "expected"),
    [(["a.rs", "b.txt"], "rust"), (["a.js", "b.ts"], "typescript"), (["a.RB"], "ruby"), (["a.txt", "b"], "python")],
)
def test_file_extensions_name_the_language(paths, expected):
    assert detect_language(paths=paths) == expected


def test_unknown_extension_is_plain_text_unless_the_code_is_python():
    assert [detect_language([text], ["a.nim"]) for text in ("proc f(): int = 1", "x = 1")] == ["nim", "python"]


def test_files_in_unrelated_languages_are_rejected():
    with pytest.raises(InputError, match=r"several languages \(go, python\)"):
        detect_language(paths=["a.py", "b.go"])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["```bash\nnpm install a-package-with-a-long-name\n```\n```c#\nint a;\n```"], "csharp"),
        (["```sql\nSELECT a, b, c FROM a_long_table\n```\n```python\nx = 1\n```"], "python"),
        (["```bash\npip install x\n```", "def f():\n    return 1"], "python"),
        (["```bash\npip install x\n```\n```\nprint(1)\n```"], "python"),
        (['QUERY = """\n```sql\nSELECT 1\n```\n"""'], "python"),
        (["fn add(a: i32) -> i32 { a }"], "rust"),
        (["def f(:"], "python"),
    ],
)
def test_fences_and_bare_code_name_the_language(texts, expected):
    assert detect_language(texts) == expected


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Write a TypeScript function that adds.", "typescript"),
        ("Implement `add(a, b)` in Go.", "go"),
        ("In C++, print a sum.", "cpp"),
        ("Write a SQL query for the top three.", "sql"),
        ("/* Add. */\nconst add = (a, b) => {\n", "javascript"),
        ("Write a function that builds a SQL query.", None),
        ("Write a function that escapes text for use in JavaScript.", None),
        ("Create a shell command from the arguments with a function `quote`.", None),
        ("Port this to Python:\n```js\nf(1);\n```", None),
        ("Write a go function.", None),
    ],
)
def test_prompt_names_a_language_only_by_requesting_a_program_in_it(prompt, expected):
    assert assign_task_language(Task("t", prompt)).language == expected


def test_python_candidates_outweigh_a_language_in_the_prompt():
    assert detect_language(["run = lambda: 1"], prompt="Write a shell script runner.") == "python"
