import pytest

from latentcode import InputError, LocalAuthor, Sampling, Task, generate
from latentcode.engine.engine import Engine

TASKS = [Task("a", "Add two numbers."), Task("b", "Subtract them.")]
SAMPLING = Sampling(temperature=1, max_tokens=6)


def test_samples_are_seeded_and_resumed(tiny_model_directory, engine, cache_directory):
    def get_replies(samples):
        return [sample.row["reply"] for sample in samples]

    first = generate(TASKS, LocalAuthor(engine), 2, SAMPLING)
    assert [(sample.task.task_id, sample.sample_index) for sample in first] == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]
    assert first[0].row.items() >= {"max_tokens": 6, "thinking": False, "stopped": "cut off"}.items()
    resumed = Engine(tiny_model_directory, device="cpu")
    assert get_replies(generate(TASKS, LocalAuthor(resumed), 2, SAMPLING)) == get_replies(first)
    assert "model_runner" not in vars(resumed)
    (cache_directory / "results.sqlite").unlink()
    assert get_replies(generate(TASKS[1:], LocalAuthor(engine), 3, SAMPLING))[:2] == get_replies(first)[2:]
    assert get_replies(generate(TASKS, LocalAuthor(engine), 2, SAMPLING, seed=1)) != get_replies(first)


def test_context_overflow_affects_only_its_own_sample(engine):
    samples = generate([Task("long", "x" * 3000), TASKS[0]], LocalAuthor(engine), 1, SAMPLING)
    assert [sample.row["stopped"] for sample in samples] == ["prompt too long", "cut off"]


def test_a_real_model_stops_at_its_closing_fence():
    backend = LocalAuthor(Engine("HuggingFaceTB/SmolLM2-135M-Instruct"))
    [sample] = generate([Task("t", "Write add(a, b), which returns a + b.")], backend, 1, Sampling(max_tokens=150))
    assert sample.row["stopped"] == "fence" and "def add(a, b):" in sample.text and "```" not in sample.text


@pytest.mark.parametrize(("name", "value"), [("temperature", "1"), ("top_p", 0), ("max_tokens", 1.5)])
def test_an_invalid_sampling_parameter_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} must be .* got {value!r}"):
        Sampling(**{name: value})
