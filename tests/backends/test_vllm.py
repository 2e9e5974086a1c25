"""The vLLM backend and its worker, against a scripted package with vLLM 0.36's interface."""

import json
import os
import sysconfig
import venv
from pathlib import Path

import pytest
import tiny

from latentcode import InputError, LatentcodeError, LocalAuthor, Sampling
from latentcode.backends.base import Completion, GenerationRequest
from latentcode.backends.factory import BackendConfig, create_backend
from latentcode.languages.prompts import get_opening_fence
from latentcode.pipelines.loading import load_generator

SCRIPTED_VLLM = """
import json, os, sys
from pathlib import Path
from types import SimpleNamespace

EngineArgs = SamplingParams = dict
directory = Path(sys.prefix)

def record_call(**fields):
    with open(directory / "calls.jsonl", "a") as file:
        print(json.dumps(fields), file=file)

class LLMEngine:
    @classmethod
    def from_engine_args(cls, arguments):
        print("a log line on standard output")
        record_call(arguments=arguments, environment=dict(os.environ), pid=os.getpid())
        engine = cls()
        engine.replies, engine.waiting = json.loads((directory / "replies.json").read_text()), []
        return engine

    def add_request(self, request_id, prompt, parameters):
        record_call(**prompt, **parameters)
        self.waiting.append(request_id)

    def has_unfinished_requests(self):
        return bool(self.waiting)

    def step(self):
        tokens, finish_reason, stop_reason = self.replies.pop(0)
        choice = SimpleNamespace(token_ids=tokens, finish_reason=finish_reason, stop_reason=stop_reason)
        return [SimpleNamespace(request_id=self.waiting.pop(), finished=True, outputs=[choice])]
"""
REQUESTS = [GenerationRequest("Add.", 7), GenerationRequest("Subtract.", 8), GenerationRequest("Divide.", 9)]
OPENING_FENCE, FENCE = get_opening_fence(REQUESTS[0].prompt), "\n```"


@pytest.fixture
def environment(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    files = {
        "vllm/__init__.py": SCRIPTED_VLLM,
        "vllm/sampling_params.py": "class RequestOutputKind: FINAL_ONLY = 2",
        "vllm-0.36.0.dist-info/METADATA": "Name: vllm\nVersion: 0.36.0",
        "torch/__init__.py": "class cuda: device_count = lambda: 4",
    }
    for name, text in files.items():
        (packages / name).parent.mkdir(exist_ok=True)
        (packages / name).write_text(text)
    return tmp_path / "env"


@pytest.fixture
def create_scripted_backend(environment, tiny_model_directory):
    def create_with_replies(*replies, model=tiny_model_directory, **options):
        tokenizer = tiny.create_tokenizer()
        encoded = [(tokenizer.encode(text, add_special_tokens=False), *reasons) for text, *reasons in replies]
        (environment / "replies.json").write_text(json.dumps(encoded))
        return create_backend(BackendConfig(model, vllm_python=str(environment / "bin/python"), **options))

    return create_with_replies


def read_calls(environment):
    return [json.loads(line) for line in (environment / "calls.jsonl").read_text().splitlines()]


def test_completions_have_the_local_prompts_and_stop_reasons(create_scripted_backend, environment, engine):
    backend = create_scripted_backend(("x = 1\n```", "stop", FENCE), ("y</s>", "stop", None), ("z =", "length", None))
    assert dict(backend.generate_completions(REQUESTS, Sampling(0.8, 0.9, 20))) == {
        2: Completion(OPENING_FENCE + "x = 1\n```", "fence", 9),
        1: Completion(OPENING_FENCE + "y", "end", 1),
        0: Completion(OPENING_FENCE + "z =", "cut off", 3),
    }
    start, first, second, _ = read_calls(environment)
    prompt = LocalAuthor(engine).encode_prompt("Add.", False).tokens.tolist()
    expected = {"temperature": 0.8, "top_p": 0.9, "max_tokens": 20, "seed": 7, "stop": [FENCE], "output_kind": 2}
    assert first == {"prompt_token_ids": prompt, **expected}
    assert start["arguments"]["max_model_len"] == len(second["prompt_token_ids"]) + 20


def test_generation_continues_past_a_fence_inside_a_string(create_scripted_backend, environment):
    backend = create_scripted_backend(('s = """\n```', "stop", FENCE), ('"""\n```', "stop", FENCE))
    [(_, completion)] = backend.generate_completions(REQUESTS[:1], Sampling(max_tokens=30))
    assert completion == Completion(OPENING_FENCE + 's = """\n```"""\n```', "fence", 18)
    _, first, second = read_calls(environment)
    assert len(second["prompt_token_ids"]) == len(first["prompt_token_ids"]) + 11 and second["max_tokens"] == 19


def test_worker_has_reporting_off_and_uses_loopback(create_scripted_backend, environment, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    backend = create_scripted_backend(("y</s>", "stop", None), device="split")
    list(backend.generate_completions(REQUESTS[:1], Sampling()))
    start = read_calls(environment)[0]
    names = "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
    assert [start["environment"][name] for name in names] == ["1", "127.0.0.1", "lo", "lo"]
    assert start["arguments"]["tensor_parallel_size"] == 4 and not start["arguments"]["trust_remote_code"]


def test_qwen3_with_an_output_bias_uses_the_transformers_implementation(create_scripted_backend, environment, tmp_path):
    config_path = Path(tiny.save_model(tmp_path / "model", "qwen3")) / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"attention_bias": True}))
    backend = create_scripted_backend(("y</s>", "stop", None), model=str(config_path.parent))
    list(backend.generate_completions(REQUESTS[:1], Sampling()))
    assert read_calls(environment)[0]["arguments"]["model_impl"] == "transformers"


@pytest.mark.parametrize(("failures", "message"), [([], "exited with status 1"), ([("y", "abort", None)], "'abort'")])
def test_failure_is_raised_after_the_finished_completions(failures, message, create_scripted_backend, environment):
    completions = create_scripted_backend(("y</s>", "stop", None), *failures).generate_completions(REQUESTS, Sampling())
    assert next(completions)[1].stopped == "end"
    with pytest.raises(LatentcodeError, match=message):
        next(completions)
    with pytest.raises(ProcessLookupError):
        os.kill(read_calls(environment)[0]["pid"], 0)


def test_prompt_that_exceeds_the_context_does_not_start_vllm(create_scripted_backend, environment):
    completions = create_scripted_backend().generate_completions([GenerationRequest("x" * 3000, 0)], Sampling())
    assert list(completions) == [(0, Completion("", "prompt too long", 0))]
    assert not (environment / "calls.jsonl").exists()


def test_identity_differs_from_the_local_backend_and_between_dtypes(create_scripted_backend, engine):
    backends = LocalAuthor(engine), create_scripted_backend(), create_scripted_backend(dtype="float16")
    assert len({backend.identity for backend in backends}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu"}, "device must"),
        ({"dtype": "int8"}, "dtype must"),
        ({"endpoint": "http://localhost"}, "either"),
    ],
)
def test_unsupported_option_is_rejected(options, message, create_scripted_backend):
    with pytest.raises(InputError, match=message):
        create_scripted_backend(**options)


def test_steering_is_rejected_instead_of_ignored(environment):
    with pytest.raises(InputError, match="steer export"):
        load_generator(BackendConfig(vllm_python=str(environment / "bin/python")), "model.vectors", safe=False)


@pytest.mark.parametrize("has_interpreter", [False, True])
def test_interpreter_without_vllm_is_rejected(has_interpreter, tmp_path, tiny_model_directory):
    if has_interpreter:
        venv.create(tmp_path, symlinks=True)
    with pytest.raises(InputError, match="pip install vllm"):
        create_backend(BackendConfig(tiny_model_directory, vllm_python=str(tmp_path / "bin/python")))
