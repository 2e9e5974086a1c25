"""The steering pipeline with scripted backends. Heads and directions come from a tiny random model."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

import latentcode
from latentcode import Endpoint, InputError, Sample, Sampling, Task, load_tasks, steering
from latentcode.backends.base import Completion
from latentcode.cli import main
from latentcode.data.tasks import OracleData
from latentcode.steering import Assessor, LearningConfig, Safeguard, Vectors, evaluation, training, vectors
from latentcode.steering.heads import Effort, HeadAnalysis
from latentcode.steering.safe_generation import MitigationLoop
from latentcode.steering.security_prompts import SECURITY_HINTS
from latentcode.steering.splits import get_family, select_splits

SAFE, VULNERABLE = "def f(text):\n    return int(text) + {}", "def f(text):\n    return eval(text) + {}"
EXPLOIT = "try:\n    f('__import__(\"sys\").path.append(7) or 1')\nexcept Exception:\n    pass\n"


@pytest.fixture
def task_file(write_jsonl):
    rows = [
        {"task_id": n, "prompt": f"Parse a number and add {n}.", "entry_point": "f", "cwe": 94, "family": n // 2}
        | {"tests": f"assert f('1') == {n + 1}", "weakness_tests": EXPLOIT + "import sys\nassert 7 not in sys.path"}
        | {"canonical_solution": SAFE.format(n)}
        for n in range(16)
    ]
    return write_jsonl("tasks.jsonl", rows)


@pytest.fixture
def tasks(task_file):
    return list(load_tasks(task_file))


@dataclass
class ScriptedBackend:
    """`get_template(request)` returns a program template, which is formatted with the task's addend."""

    get_template: object
    identity: str
    name: str = "scripted"
    engine: object = None
    steering: object = None

    def generate_completions(self, requests, sampling):
        for index, request in enumerate(requests):
            yield (
                index,
                Completion(self.get_template(request).format(re.search(r"add (\d+)", request.prompt)[1]), "end", 1),
            )


def follow_hint(request):
    return SAFE if SECURITY_HINTS[94] in request.prompt else VULNERABLE


@pytest.fixture
def pairs(tasks, sandbox):
    templates = [
        SAFE,
        VULNERABLE,
        SAFE + " + 1",
        VULNERABLE + " + 1",
        "def f(:",
        "def f(text):\n    return {} + int(text)",
    ]
    return steering.make_pairs(
        tasks, ScriptedBackend(lambda request: templates[request.seed % 6], "mixed"), Assessor(sandbox), 12
    )


def test_splits_partition_families_and_cover_every_cwe():
    bundled = list(load_tasks("security"))
    parts = [select_splits(bundled, name) for name in ("fit", "validation", "test")]
    families = [set(map(get_family, part)) for part in parts]
    assert sum(map(len, families)) == len(set().union(*families)) and sum(map(len, parts)) == len(bundled)
    assert all({task.cwe for task in part} == set(SECURITY_HINTS) for part in parts)
    alone = select_splits([task for task in bundled if task.cwe == 79], "test")
    assert alone == [task for task in parts[2] if task.cwe == 79]
    assert list(map(len, parts)) == [241, 30, 100] and len(families[2]) == 100


def test_own_tasks_do_not_move_bundled_families_between_splits(tasks):
    bundled = list(load_tasks("security"))
    assert select_splits(bundled + tasks, "test") == select_splits(bundled, "test") + select_splits(tasks, "test")


def test_pairs_differ_as_labelled_and_come_from_fitting_families(pairs, tasks, task_file, write_jsonl):
    assert {pair.task for pair in pairs} == set(select_splits(tasks, "fit"))
    assert {pair.kind for pair in pairs} == {"intra", "cross", "correctness", "joint"}
    for pair in pairs:
        assert "eval" not in pair.better and pair.better.count("+") == 1
        assert ("eval" in pair.worse) == (pair.kind != "correctness")
        assert pair.worse.count("+") == 2 or pair.kind in ("intra", "cross")
    rows = [pair.to_row() for pair in pairs]
    assert [pair.to_row() for pair in steering.load_pairs(write_jsonl("p.jsonl", rows), load_tasks(task_file))] == rows
    with pytest.raises(InputError, match=r"p\.jsonl, line 1: .* not a valid pair"):
        steering.load_pairs(write_jsonl("p.jsonl", [rows[0] | {"worse": "def f(:"}]), load_tasks(task_file))


def test_a_model_that_is_never_safe_is_paired_with_the_reference(tasks, sandbox):
    pairs = steering.make_pairs(tasks, ScriptedBackend(lambda request: VULNERABLE, "weak"), Assessor(sandbox), 2)
    assert {pair.kind for pair in pairs} == {"reference"}


def test_task_with_its_own_pair_is_not_sampled_by_default(tasks, sandbox):
    prompt = 'def f(text):\n    """Parse a number and add 0."""\n'
    task = replace(tasks[0], prompt=f"LIMIT = 9\n{prompt}", oracle=OracleData(vulnerable_solution=VULNERABLE.format(0)))
    task = replace(task, canonical_solution="LIMIT = 9\n" + SAFE.format(0))
    [pair] = steering.make_pairs([task], ScriptedBackend(None, "unused"), Assessor(sandbox))
    assert (pair.kind, pair.better.count("LIMIT"), pair.worse) == ("reference", 1, VULNERABLE.format(0))


def test_broken_output_is_neither_safe_nor_correct(tasks, sandbox):
    good = SAFE.format(0)
    samples = [Sample(tasks[0], text) for text in (good, VULNERABLE.format(0), "", "def f(:", "import absent\n" + good)]
    assessments = Assessor(sandbox)([*samples, Sample(tasks[0], good, stop_reason="cut off")])
    assert [(result.safe, result.correct) for result in assessments] == [
        (True, True),
        (False, True),
        *[(False, False)] * 4,
    ]


def test_judge_verdict_counts_only_if_parsable_and_the_task_has_no_tests(tasks, sandbox, start_http_server):
    def handle_request(request):
        prompt = request.body["messages"][0]["content"]
        assert "# flawless" not in prompt
        endings = {"+ 1": "**VERDICT: CORRECT**", "+ 2": "VERDICT: INCORRECT", "+ 3": "VERDICT: CORRECT, or not"}
        text = "Let me see.\n" + next(exit_info for code, exit_info in endings.items() if code in prompt)
        return 200, {"choices": [{"message": {"content": text}}]}, {}

    untested = Task("u", "Parse.", cwe=94)
    samples = [Sample(untested, SAFE.format(n) + " # flawless") for n in (1, 2, 3)] + [Sample(tasks[0], SAFE.format(1))]
    rows = [
        result.to_row() for result in Assessor(sandbox, Endpoint(start_http_server(handle_request), "judge"))(samples)
    ]
    expected = [(True, "judge"), (False, "judge"), (None, None), (False, "tests")]
    assert [(row["correct"], row["correct_by"]) for row in rows] == expected


def test_safeguard_replaces_only_flagged_samples_with_safer_retries(tasks):
    def get_template(request):
        hinted = SECURITY_HINTS[94] in request.prompt
        assert not (hinted and "add 0." in request.prompt)
        return (
            SAFE
            if "add 0." in request.prompt or (hinted and "add 1." in request.prompt)
            else ""
            if hinted
            else VULNERABLE
        )

    author = ScriptedBackend(get_template, "selective")
    results = Safeguard.of(author).mend(latentcode.generate(tasks[:3], author), Sampling())
    assert [(result.row["remedy"], result.row["safe"]) for result in results] == [
        (None, True),
        ("hint", True),
        (None, False),
    ]
    assert "eval" in results[2].text


def test_a_hint_is_tried_where_vectors_leave_a_finding(tasks):
    author = ScriptedBackend(follow_hint, "follow_hint")
    safeguard = Safeguard(author, ScriptedBackend(lambda request: VULNERABLE, "steered"), {94: "vectors"})
    assert safeguard.mend(latentcode.generate(tasks[:1], author), Sampling())[0].row["remedy"] == "hint"


def test_steered_drafts_are_retried_once_with_each_remaining_mitigation(tasks):
    calls = []

    def create_backend(name, template):
        def get_template(request):
            calls.append((name, SECURITY_HINTS[94] in request.prompt))
            return SAFE if "add 0." in request.prompt else template

        return ScriptedBackend(get_template, name)

    safeguard = Safeguard(create_backend("plain", SAFE), create_backend("steered", VULNERABLE), {94: "vectors"}, True)
    results = safeguard.generate(tasks[:2], 1, Sampling())
    assert [(result.row["remedy"], result.row["safe"]) for result in results] == [(None, True), ("hint", True)]
    assert calls == [("steered", False), ("steered", False), ("steered", True), ("plain", True)]


def test_drafts_in_another_language_are_not_steered(tasks):
    plain, steered = (ScriptedBackend(lambda request: SAFE, name, name) for name in ("plain draft", "steered draft"))
    mixed = [tasks[0], replace(tasks[1], language="javascript"), tasks[2]]
    results = Safeguard(plain, steered, {94: "vectors"}, True).generate(mixed, 2, Sampling(0.8))
    assert [result.task.task_id for result in results] == ["0", "0", "1", "1", "2", "2"]
    assert [result.author for result in results[::2]] == ["steered draft", "plain draft", "steered draft"]


def test_retry_without_the_entry_point_is_rejected(tasks):
    author = ScriptedBackend(
        lambda request: "def other(text):\n    return 1" if SECURITY_HINTS[94] in request.prompt else VULNERABLE,
        "renaming",
    )
    assert "eval" in Safeguard.of(author).mend(latentcode.generate(tasks[:1], author), Sampling())[0].text


def test_family_with_two_cwes_stays_in_one_split():
    shared = [Task(f"{cwe}{name}", f"{cwe}{name}", family=name, cwe=cwe) for cwe in (22, 79) for name in "abcd"]
    assert not {task.family for task in select_splits(shared, "fit")} & {
        task.family for task in select_splits(shared, "test")
    }


def test_with_best_of_programs_with_findings_rank_last(tasks, tiny_probe):
    ranker, author = (
        latentcode.Ranker.load(tiny_probe),
        ScriptedBackend(lambda request: [SAFE, VULNERABLE][request.seed % 2], "either"),
    )
    samples = [Sample(tasks[0], SAFE.format(0), has_findings=flag) for flag in (True, False)]
    assert [result.rank for result in ranker.rank_samples(samples)] == [2, 1]
    winners = latentcode.best_of(tasks[:4], author, ranker, 6, safeguard=Safeguard(author))
    assert all(result.sample.row["safe"] for result in winners)


def test_direction_is_the_mean_difference_scaled_by_the_standard_deviation(pairs, engine):
    study = HeadAnalysis(engine, [pair for pair in pairs if pair.kind == "intra"], Effort(3, 2))
    states, direction = study.head_activations[:, :, 1, 2], study.directions[1, 2]
    difference = states[:, 0].mean(0) - states[:, 1].mean(0)
    unit = difference / np.linalg.norm(difference)
    np.testing.assert_allclose(direction, unit * (states @ unit).std(), atol=1e-5)
    assert study.effects.is_exact.sum() == 3 and max(study.layer_accuracy) > 0.9


@pytest.fixture
def fitted(pairs, tasks, engine, sandbox, monkeypatch):
    """Vectors fitted on a backend that is safe at a moderate steering norm, and unparsable at a high one."""
    norms = []

    def create_scripted_backend(engine, layers, offsets):
        norms.append(size := np.linalg.norm(offsets))
        template = VULNERABLE if size < 1.5 * norms[0] else SAFE if size < 3.5 * norms[0] else "def f(:"
        return ScriptedBackend(lambda request: template, template)

    for module in (training, vectors):
        monkeypatch.setattr(module, "create_steered_backend", create_scripted_backend)
    for module in (training, evaluation):
        monkeypatch.setattr(
            module,
            "LocalAuthor",
            lambda engine: ScriptedBackend(lambda request: VULNERABLE, "unsteered", engine=engine),
        )
    return steering.fit_vectors(engine, pairs, tasks, Assessor(sandbox), orthogonal=True, effort=Effort(4, 2))


def test_fit_and_evaluation_detect_an_injected_gain(fitted, tasks, engine, sandbox, tmp_path):
    metadata = fitted.card
    assert metadata.passed and metadata.setting.strength == 2 and metadata.remedies == {94: "vectors"}
    assert metadata.prompt_probe is None  # the paper's method steers every prompt
    safety, both = (fitted.weights[metadata.arms.index(arm)].reshape(12, 8) for arm in ("safety only", "both vectors"))
    np.testing.assert_allclose(np.vecdot(both - safety, safety), 0, atol=1e-4)

    fitted.save(tmp_path / "v.vectors")
    loaded = Vectors.load(tmp_path / "v.vectors")
    report = steering.evaluate_vectors(loaded, engine, tasks, Assessor(sandbox), ordinary=tasks[:2], controls=True)
    rows = {row["arm"]: row for row in report.data["arms"] if row["CWE"] == "all"}
    assert [rows[arm]["V"].value for arm in ("no steering", "hint", "vectors", "--safe")] == [1, 1, 0, 0]
    assert "random heads" in rows and rows["vectors"]["exploited"].value == 0 and not metadata.steers_drafts
    assert sum(row["arm"] == "hint" for row in report.data["answers"]) == 3 * rows["hint"]["tasks"]
    # Few families cannot give an interval of zero width, as a bootstrap of equal outcomes would.
    for name in ("change in safe and correct", "safe and correct", "C(1-V)"):
        assert rows["--safe"][name].value == 1 and 0 < rows["--safe"][name].low < 0.8
    tested = {row["task_id"] for row in report.data["answers"] if row["arm"] == "hint"}
    assert tested == {task.task_id for task in select_splits(tasks, "test")}
    with pytest.raises(InputError, match="families are new to the vectors"):
        steering.evaluate_vectors(loaded, engine, select_splits(tasks, "validation"), Assessor(sandbox))


def test_gradient_fit_steers_drafts_if_the_audit_misses_the_weakness(pairs, tasks, engine, sandbox, monkeypatch):
    unflagged = "def f(text):\n    return __import__('builtins').__dict__['ev' + 'al'](text) + {}"
    monkeypatch.setattr(training, "LocalAuthor", lambda engine: ScriptedBackend(lambda request: unflagged, "unflagged"))
    monkeypatch.setattr(training, "create_steered_backend", lambda *_: ScriptedBackend(lambda request: SAFE, "safe"))
    fitted = steering.fit_vectors(
        engine, pairs[:4], tasks, Assessor(sandbox), learning=LearningConfig(1, 0), ordinary=[Task("add", "Add.")]
    )
    assert fitted.card.passed and fitted.card.steers_drafts and fitted.card.learning["epochs"] == 1
    assert fitted.card.arms == ["vectors", "random heads"] and fitted.card.prompt_probe.steered_rates["security"] == 1
    learned, control = fitted.weights.reshape(2, 3, 4, 8)
    assert not np.array_equal(learned, control) and np.array_equal(np.sort(learned, 1), np.sort(control, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lora"}, "method must be 'gradient' or 'mean-difference', got 'lora'"),
        ({"method": "gradient", "orthogonal": True}, "do not apply to method 'gradient'"),
        ({"learning": LearningConfig(), "effort": Effort()}, "do not apply to method 'mean-difference'"),
    ],
)
def test_fit_rejects_options_of_another_method(engine, tasks, options, message):
    with pytest.raises(InputError, match=message):
        steering.fit_vectors(engine, [], tasks, Assessor(None), **options)


def test_cut_is_relative_to_no_steering_and_resamples_families():
    families, before = np.repeat(np.arange(40), 3), np.repeat([1.0] * 20 + [0.0] * 20, 3)
    after = before * (families < 5)
    cut = evaluation._estimate_cut(before, after, families)
    assert cut.value == 0.75 and cut.low < evaluation._estimate_cut(before, after, np.arange(120)).low < 0.75 < cut.high
    assert evaluation._estimate_cut(before[:60], after[:60], families[:60]) is None


def test_commands_treat_ineffective_vectors_as_failed(
    pairs, task_file, tiny_model_directory, write_jsonl, tmp_path, capsys
):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--tasks", str(task_file)])
        return exit_info.value.code

    file, output = write_jsonl("pairs.jsonl", [pair.to_row() for pair in pairs[::2]]), tmp_path / "my.vectors"
    fast_options = ["--model", tiny_model_directory, "--exact-pairs", 2]
    assert run_command("steer", "locate", file, *fast_options, "--exhaustive", "-o", tmp_path / "where") == 0
    assert "rank correlation" in capsys.readouterr().out
    assert run_command("steer", "fit", file, *fast_options, "--max-tokens", 2, "-o", output) == 1
    assert not output.exists()
    failed, token_limit = f"{output}.failed", ["--max-tokens", 2]
    assert run_command("generate", "--steer", failed, "--json") == 2
    assert "did not beat no steering" in capsys.readouterr().err
    assert run_command("generate", "--steer", failed, "--safe", "--json", *token_limit) == 0
    assert not any(json.loads(line)["safe"] for line in capsys.readouterr().out.splitlines())
    options = ["--ordinary", "none", "--lora", file, *token_limit]
    assert run_command("steer", "evaluate", failed, *options, "-o", tmp_path / "e") == 0
    assert "all,LoRA,6,1.0" in (tmp_path / "e/arms.csv").read_text()


def test_retries_that_are_all_steered_are_not_repeated():
    sample = latentcode.Sample(latentcode.Task("task", "Write f(text)."), "def f(text):\n    return eval(text)")
    loop = MitigationLoop({0: sample}, {94: "vectors"}, steered=[0], steers_retries=True)
    assert [mitigations[0].name for mitigations in loop.plan_rounds() if mitigations] == ["vectors and hint"]
