import csv
import re

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from latentcode import InputError, LatentcodeError, Task
from latentcode.backends.base import Completion
from latentcode.cli import main
from latentcode.grading.verdict import Verdict
from latentcode.probes.classification import ClassificationData
from latentcode.prompting import PromptSettings, conditions, pass_rates, study_tests
from latentcode.prompting.completions import Answer
from latentcode.prompting.conditions import MAIN, Condition, Prompt
from latentcode.prompting.report import StudyRun, build_report
from latentcode.stats.paired import compute_newcombe_interval


@pytest.fixture
def write_addition_tasks(write_jsonl):
    """Tasks whose description omits the amount to add. It alternates between 7 and 1."""

    def write_tasks(count):
        rows = []
        for n in range(count):
            amount = 1 if n % 2 else 7
            tests = "".join(f"assert f({x}) == {x + amount}\n" for x in range(10 * n, 10 * n + 4))
            row = {"task_id": n, "prompt": f"Add a constant, take {n}.", "tests": tests}
            rows.append(row | {"difficulty": "easy" if n % 2 else "hard"})
        return str(write_jsonl("adders.jsonl", rows))

    return write_tasks


def create_responder(get_amount, **extra):
    def handle_request(request):
        prompt = request.body["messages"][0]["content"]
        code = f"```python\ndef f(x):\n    return x + {get_amount(prompt)}\n```"
        fields = {name: compute_field(prompt) for name, compute_field in extra.items()}
        return 200, {"choices": [{"message": {"content": code}, "finish_reason": "stop"}], **fields}, {}

    return handle_request


def infer_amount_from_tests(prompt):
    test = re.search(r"f\((\d+)\) == (\d+)", prompt)
    return int(test[2]) - int(test[1]) if test else 1


def run_study(tasks, url, **settings):
    return study_tests(PromptSettings(tasks=[tasks], models=["scripted"], endpoint=url, **settings))


@pytest.mark.parametrize(
    ("model", "tasks", "verdict"),
    [
        (infer_amount_from_tests, 20, pass_rates.USES_TESTS),
        (lambda prompt: 1, 76, pass_rates.ONLY_REACTS),
        (lambda prompt: 1, 10, pass_rates.INCONCLUSIVE),
    ],
)
def test_study_reaches_expected_conclusion_for_scripted_model(
    model, tasks, verdict, write_addition_tasks, start_http_server
):
    report = run_study(write_addition_tasks(tasks), start_http_server(create_responder(model)))
    assert report.data["verdicts"][0]["verdict"] == verdict
    assert ("Tests worth adding" in report.findings[1]) == (model is infer_amount_from_tests)
    gains = {row["difficulty"]: row["gains"] for row in report.data["strata"]}
    assert gains == {"easy": 0, "hard": tasks // 2 if model is infer_amount_from_tests else 0}


def test_study_resumes_after_endpoint_failure(write_addition_tasks, start_http_server):
    answered, request_limit = [], [25]

    def handle_request(request):
        if len(answered) >= request_limit[0]:
            return 503, {}, {"Retry-After": "0.01"}
        answered.append(request.body["messages"][0]["content"])
        return create_responder(infer_amount_from_tests)(request)

    tasks, url = write_addition_tasks(10), start_http_server(handle_request)
    with pytest.raises(LatentcodeError, match="run this again"):
        run_study(tasks, url)
    request_limit[0] = 1000
    rates = {row["condition"]: row["pass rate"].value for row in run_study(tasks, url).data["pass_rates"]}
    assert len(answered) == len(set(answered)) == 60
    assert (rates[conditions.TESTS], rates[conditions.DESCRIPTION]) == (1, 0.5)


def test_study_skips_activations_when_endpoint_token_ids_differ(
    write_addition_tasks, start_http_server, engine, tiny_model_directory
):
    def encode_prompt(prompt):
        return engine.chat.encode(prompt + ("!" if "take 3" in prompt else "")).tokens.tolist()

    report = run_study(
        write_addition_tasks(10),
        start_http_server(create_responder(infer_amount_from_tests, prompt_token_ids=encode_prompt)),
        reader=tiny_model_directory,
    )
    assert "5 of 60 prompts have no activations" in report.findings[2]
    assert {row["tasks"] for row in report.data["shifts"]} == {9}


def test_each_selection_has_its_own_controls(write_addition_tasks, start_http_server):
    tests = "\n".join(f"assert f({n}) == {n + 7}" for n in range(900, 905))

    def respond_with_tests(request):
        number = re.search(r"take (\d+)", request.body["messages"][0]["content"])[1]
        return 200, {"choices": [{"message": {"content": tests.replace("90", f"9{number}0")}}]}, {}

    settings = {
        "selections": ["high5", "original1"],
        "test_writer": "strong",
        "test_endpoint": start_http_server(respond_with_tests),
    }
    rows = run_study(
        write_addition_tasks(10), start_http_server(create_responder(infer_amount_from_tests)), **settings
    ).data["pass_rates"]
    assert [(row["selection"], row["tests shown"]) for row in rows[6:]] == [("high5", 5)] * 3 + [("original1", 1)] * 3
    assert [row["pass rate"].value for row in rows[6:8]] == [0.5, 0]


def test_command_reuses_prefill_activations(write_addition_tasks, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "latentcode.engine.capture.capture_activations", lambda *_: pytest.fail("a prompt was captured twice")
    )
    command = [
        "study",
        "tests",
        "--tasks",
        write_addition_tasks(12),
        "--model",
        tiny_model_directory,
        "--max-tokens",
        "3",
        "--select",
        "high2",
    ]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "-o", str(tmp_path / "out")])
    with open(tmp_path / "out/probes.csv") as file:
        condition, success, _ = csv.DictReader(file)
    assert 0.5 < float(condition["AUC"]) <= 1
    assert "not scored" in success["note"]
    assert "too small to tell" in (tmp_path / "out/report.html").read_text()
    assert tiny_model_directory not in (tmp_path / "out/settings.json").read_text()


def test_prefill_activations_equal_uncached_capture(engine):
    from latentcode import LocalAuthor, Sampling
    from latentcode.backends.base import GenerationRequest
    from latentcode.engine.capture import capture_activations

    backend, prompts = LocalAuthor(engine, cache_prompt_activations=True), ["Add one.", "Add one, twice."]
    list(backend.generate_completions([GenerationRequest(prompt, 0) for prompt in prompts], Sampling(max_tokens=1)))
    passages = [backend.encode_prompt(prompt, False) for prompt in prompts]
    fresh = dict(capture_activations(engine.model_runner, passages, engine.all_layer_taps))
    for index, cached in engine.capture(passages, engine.all_layer_taps):
        np.testing.assert_allclose(cached.layers, fresh[index].layers, atol=1e-4)


def test_study_rejects_tasks_without_literal_tests(write_jsonl):
    tasks = write_jsonl("tasks.jsonl", [{"task_id": 1, "prompt": "Do.", "tests": "assert f(1) > 0"}])
    with pytest.raises(InputError, match="no task has a test that a prompt could show"):
        run_study(str(tasks), "http://127.0.0.1:1/v1")


def create_synthetic_run(rng):
    """Activations shift with prompt length, and more for harmed tasks. Layer 2 encodes success."""
    answers = []
    for number in range(80):
        task, base, solved = Task(str(number), f"Task {number}"), rng.normal(size=(3, 16)) + 4, number % 2 == 0
        for condition in conditions.CONDITION_NAMES:
            added = 0 if condition == conditions.DESCRIPTION else int(rng.integers(10, 100))
            passed = bool(solved != (added > 0 and rng.random() < 0.3))
            activations = base + rng.normal(size=(3, 16)) * (added / 100 + (solved and not passed))
            activations[1, 0] = 8 * passed
            prompt = Prompt(task, Condition(MAIN, condition), 3, condition[:5] + "x" * added)
            verdict = Verdict("pass" if passed else "error")
            answers.append(Answer(prompt, Completion("", "end", 1), "", verdict, passed, activations, added))
    return StudyRun("model", "tasks", answers)


def test_report_detects_only_injected_signals():
    data = build_report([create_synthetic_run(np.random.default_rng(0))], 0.05, 0, {}).data
    condition, success, _ = data["probes"]
    assert success["AUC"].low > 0.9 and success["best layer"] == 2
    assert success["AUC from length"].low < 0.5
    assert condition["AUC"].value < condition["AUC from length"].value
    shifts = {row["outcome"]: row["shift"] for row in data["shift_by_outcome"]}
    assert shifts["harmed, less passes both"].low > shifts["rescued, less fails both"].high


def test_conclusion_is_inconclusive_when_few_tasks_are_solved():
    contrast = pass_rates.Contrast(
        Condition(MAIN, conditions.SHUFFLED),
        Condition(MAIN, conditions.TESTS),
        None,
        300,
        2,
        1,
        1,
        compute_newcombe_interval(1, 1, 300),
        1,
    )
    assert pass_rates.derive_conclusion([contrast], 0.05)[0] == pass_rates.INCONCLUSIVE


def test_classifier_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels, tasks = rng.integers(3, size=90), np.arange(90) // 3
    features = rng.normal(size=(90, 7)) + labels[:, None] / 2
    data = ClassificationData(labels, tasks, tasks % 5)
    scores, is_held_out = data.compute_scores(features), data.folds == 0
    scaled, targets = (features - features.mean(0)) / features.std(0, ddof=1), data.one_hot_labels[~is_held_out]
    expected = (
        Ridge(0.1 * 7, fit_intercept=False)
        .fit(scaled[~is_held_out], targets - targets.mean(0))
        .predict(scaled[is_held_out])
    )
    np.testing.assert_allclose(scores[is_held_out], expected, atol=1e-4)
    assert data.estimate_auc(scores).value == pytest.approx(roc_auc_score(data.one_hot_labels, scores))
