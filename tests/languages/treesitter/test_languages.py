import subprocess
import sys

import pytest

from latentcode import Sample, Task
from latentcode.languages import extract_code, extract_sample_code, get_entry_point, load_language, normalize_sample
from latentcode.languages.prompts import format_generation_prompt, get_opening_fence

# By language: a program with comments in an unusual layout, and its canonical form.
PROGRAMS = {
    "javascript": (
        "// sum\nconst f=(a,\n b,)=>{ let s='x' /* c */\n if(a) return -a\n return `${s} // kept`}",
        'const f = (a, b) => {\n  let s = "x";\n  if (a)\n    return -a;\n  return `${s} // kept`;\n};',
    ),
    "typescript": (
        "/** doc */ function f < T > ( a ? : Array < T > ) : T\n{return a ! [0]}",
        "function f<T>(a?: Array<T>): T {\n  return a![0];\n}",
    ),
    "java": (
        "class A\n{ // c\nint f(List< String > a)\n{for(String s:a){n ++;}return n;}}",
        "class A {\n    int f(List<String> a) {\n        for (String s : a) {\n            n++;\n        }\n        return n;\n    }\n}",
    ),
    "go": (
        "func f(a [] int)(int,error){ // c\nn:=len(a);return n,nil}",
        "func f(a []int) (int, error) {\n\tn := len(a)\n\treturn n, nil\n}",
    ),
    "rust": (
        "/// doc\nfn f(a:& [i32])->Vec < i32 >{a . iter()\n.map(| x |* x+1).collect()}",
        "fn f(a: &[i32]) -> Vec<i32> {\n    a.iter().map(|x| *x + 1).collect()\n}",
    ),
    "c": (
        "#include<stdio.h>\n#define N  (1 + 2) // c\nint f(struct s* p){return p -> x*N;}",
        "#include <stdio.h>\n#define N (1 + 2)\n\nint f(struct s *p) {\n    return p->x * N;\n}",
    ),
    "cpp": (
        "int f(std :: vector < int >& a)\n{ /* c */ return a [0]<<1;}",
        "int f(std::vector<int> &a) {\n    return a[0] << 1;\n}",
    ),
    "csharp": (
        "class A\n{\n/// <summary/>\nint F(int ? a)\n{\nreturn a??0;\n}\n}",
        "class A {\n    int F(int? a) {\n        return a ?? 0;\n    }\n}",
    ),
    "sql": (
        "select a,count( * ) -- c\n from t where b='--'\n group\n by a",
        "SELECT a, COUNT(*)\nFROM t\nWHERE b = '--'\nGROUP BY a;",
    ),
    "shell": (
        '# c\nfor f in *.txt\ndo\n        wc   -l "$f"|sort # c\ndone',
        'for f in *.txt; do\n  wc -l "$f" | sort\ndone',
    ),
}
ADD = "function add(a, b) {\n  return a + b;\n}"
STARTER = "const sign = (x) => x < 0;\n/* Add two numbers. */\nfunction add(a, b) {\n"


@pytest.mark.parametrize("name", PROGRAMS)
def test_normal_form_is_indented_and_ignores_comments_and_layout(name):
    source, expected = PROGRAMS[name]
    assert [load_language(name).normalize_code(code).code for code in (source, expected)] == [expected] * 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_that_is_cut_off_does_not_parse(name):
    code = "SELECT a FROM t WHERE" if name == "sql" else PROGRAMS[name][1].rpartition("\n")[0]
    assert load_language(name).normalize_code(code).error.startswith("does not parse: line ")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("javascript", "function f(a) { return a + ; }"),
        ("java", 'class A { String s = "open; }'),
        ("rust", "fn f() { let x = ; }"),
        ("sql", "SELEC a FROM t"),
        ("shell", 'echo "open'),
    ],
)
def test_error_that_is_invalid_in_every_dialect_does_not_parse(name, code):
    assert load_language(name).check_syntax(code).startswith("line 1: ")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("sql", "SELECT TOP 3 [first name] FROM #people WITH (NOLOCK) WHERE id = @id"),
        ("sql", "SELECT a, FROM `p.d.t` QUALIFY ROW_NUMBER() OVER (PARTITION BY a) = 1"),
        ("sql", r"SELECT a FROM t WHERE a GLOB 'x*' AND b LIKE 'a\_' ESCAPE '\' AND c = :c"),
        ("c", "#define EACH(i, n) for (int i = 0; i < n; i++)\nint f(va_list a) { EACH(i, 3) va_arg(a, int *); APPLY(+); }"),
        ("c", "#ifdef A\nint f(int a) {\n#else\nint f() {\n#endif\nreturn 1; }"),
        ("cpp", "import std;\nstruct A { auto f(this auto&& self) { if consteval { return 1'000; } } };"),
        ("java", "import module java.base;\nvoid main() { switch (o) { case null, default -> IO.println('{'); } }"),
        ("go", "func (s *S) Map[T any](f func(int) T) []T { return nil }"),
        ("typescript", "export type * as T from './t'; const f = <const T,>(x: T) => /[({]/.test(`${x}`);"),
        ("shell", "for f in **/*(.N); do print -r -- ${(U)f} \"it's done\"; done"),
    ],
)  # fmt: skip
def test_valid_program_beyond_the_grammar_is_scored(name, code):
    assert load_language(name).normalize_code(code).failure is None


def test_unconfirmed_syntax_error_is_a_defect_only_with_a_reliable_grammar():
    code, task = "int f() { int a = 1 return a; }", Task("t", "Write f.")
    assert [load_language(name).compute_features(code, task)["undefined_name"] for name in ("java", "c")] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("javascript", "// nothing"),
        ("javascript", "function add(a, b) { /* TODO */ }"),
        ("rust", "fn add(a: i32) -> i32 { todo!() }"),
        ("shell", "I cannot help with that."),
        ("java", "Sorry"),
    ],
)
def test_reply_without_an_implementation_is_empty(name, text):
    assert normalize_sample(Sample(Task("t", "Add.", language=name), text)).failure == "empty"


@pytest.mark.parametrize(
    "reply",
    [
        ADD,
        f"Here is the function:\n\n{ADD}\n\nIt returns the sum.",
        f"```bash\nnpm init\n```\nThen:\n```js\n{ADD}\n```\nUsage:\n```js\nconsole.log(add(1, 2), add(100000, 200000), add(300000, 400000));\n```",
        f"<think>\n```js\nfunction add() {{ return 0; }}\n```\n</think>\n```javascript\n{ADD}",
        f"```js\nfunction add(a, b) {{ return a - b - 0 - 0 - 0 - 0; }}\n```\nFixed:\n```js\n{ADD}\n```",
        f"{ADD}\n```\nThat is all.",
        f"<answer>\n{ADD}\n</answer>",
    ],
)
def test_extraction_finds_the_final_program_in_a_reply(reply):
    assert extract_code(reply, Task("t", "Add two numbers.", language="js")).strip() == ADD


def test_extraction_keeps_generics_that_resemble_answer_tags():
    code = "async function get<S>(): Promise<Response> {\n  return load<Result>(<code>a</code>);\n}\n"
    assert extract_code(f"Sure:\n```ts\n{code}```", Task("t", "Get.", language="ts")) == code


@pytest.mark.parametrize("text", ["  return a + b;\n}\n", "return a + b", "```js\n  return a + b;\n```"])
def test_function_body_continues_the_starter_code(text):
    task = Task("t", STARTER, language="js")
    assert get_entry_point(task) == "add"
    assert normalize_sample(Sample(task, text, is_completion=True)).code == f"const sign = (x) => x < 0;\n\n{ADD}"


def test_whole_function_gets_the_helpers_that_it_uses_from_the_starter():
    code = extract_sample_code(Sample(Task("t", STARTER, language="js"), ADD.replace("a + b", "sign(a)")))
    assert code.startswith("const sign")


def test_demo_code_is_dropped_only_with_an_entry_point():
    code, language = f"{ADD}\nconsole.log(add(1, 2));\nmodule.exports = {{ add }};", load_language("js")
    assert language.normalize_code(code, "add").code == ADD
    assert "console.log" in language.normalize_code(code).code


def test_line_map_points_to_the_lines_as_written():
    code = "// c\nfunction f(a) {\n\n  let s = `a\nb`; return s +\n a\n}"
    assert load_language("js").map_source_lines(code, None) == {1: range(2, 3), 2: range(4, 6), 4: range(5, 7)}


def test_deep_nesting_is_normalized_without_recursion():
    assert load_language("js").normalize_code("x = " + "[" * 5000 + "]" * 5000).code.endswith("]];")


def test_prompt_and_prefill_name_the_language():
    prompt = format_generation_prompt(Task("t", "Port this Python.", language="c++"))
    assert prompt.startswith("Write C++ code") and prompt.endswith("Port this Python.")
    assert [get_opening_fence(text) for text in (prompt, "Any other prompt")] == ["```cpp\n", "```python\n"]


def test_language_without_a_grammar_is_plain_text():
    sample = Sample(Task("t", "Add.", language="rb"), "Sure:\n```ruby\ndef add(a, b)  \n\n  a + b # sum\nend\n```")
    assert not load_language("rb").has_grammar
    assert normalize_sample(sample).code == "def add(a, b)\n  a + b # sum\nend"


def test_python_does_not_import_tree_sitter():
    script = (
        "import sys, latentcode.languages.detection, latentcode.grading.grader; sys.exit('tree_sitter' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
