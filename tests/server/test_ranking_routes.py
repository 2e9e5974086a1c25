import httpx
import pytest

from latentcode import Ranker
from latentcode.rewards import make_trl_reward
from latentcode.server.service import Service

TASK = "Write double(x), which returns twice the integer x."
CORRECT, WRONG = "def double(x):\n    return 2 * x\n", "def double(x):\n    return x + 2\n"
DOCUMENTS = ["No.", CORRECT, WRONG]
CHAT = {"model": "big", "messages": [{"role": "user", "content": TASK}], "best_of": 3}


@pytest.fixture
def start_client(start_server, start_http_server, tiny_probe):
    """Return a function that starts a proxy, and returns a function that posts to it."""

    def start_proxy(sandbox=None):
        def respond(request):
            post.upstream_bodies.append(request.body)
            choices = [{"message": {"role": "assistant", "content": text}} for text in (WRONG, WRONG, CORRECT)]
            return 200, {"choices": choices}, {}

        def post(path, **body):
            return httpx.post(url + path, json=body, timeout=120)

        service = Service.load(upstream=start_http_server(respond), probe=tiny_probe, sandbox=sandbox)
        url, post.upstream_bodies = start_server(service).removesuffix("/v1"), []
        return post

    return start_proxy


@pytest.fixture
def expected_rewards(tiny_probe):
    return make_trl_reward(tiny_probe)([TASK] * 3, DOCUMENTS)


def test_rerank_returns_the_top_documents_by_reward(start_client, expected_rewards):
    results = start_client()("/v1/rerank", model="any", query=TASK, documents=DOCUMENTS, top_n=2).json()["results"]
    assert results == [
        {"index": index, "document": {"text": DOCUMENTS[index]}, "relevance_score": expected_rewards[index]}
        for index in sorted((1, 2), key=lambda index: -expected_rewards[index])
    ]


@pytest.mark.parametrize(
    "body", [{"queries": TASK, "documents": DOCUMENTS}, {"text_1": [TASK] * 3, "text_2": DOCUMENTS}]
)
def test_score_returns_rewards_in_input_order(body, start_client, expected_rewards):
    data = start_client()("/score", **body).json()["data"]
    assert data == [{"index": index, "object": "score", "score": value} for index, value in enumerate(expected_rewards)]


def test_openrlhf_query_is_scored_without_its_prompt(start_client, expected_rewards):
    prompt = f"<|im_start|>user\n{TASK}<|im_end|>\n<|im_start|>assistant\n"
    queries = [f"{prompt}{text}<|im_end|>" for text in DOCUMENTS]
    body = start_client()("/get_reward", query=queries, prompts=[prompt] * 3, labels=["", None, CORRECT]).json()
    assert body == {"rewards": expected_rewards, "scores": expected_rewards, "extra_logs": {}}


def test_program_in_the_prompt_earns_no_reward(start_client):
    prompt = f"Fix this.\n```python\n{WRONG}```\n"
    assert start_client()("/get_reward", query=[prompt + "No."], prompts=[prompt]).json()["rewards"] == [0]


def test_openrlhf_labels_run_as_tests_if_allowed(start_client, sandbox):
    body = {"query": [TASK + CORRECT, TASK + WRONG], "prompts": [TASK] * 2, "labels": ["assert double(3) == 6"] * 2}
    passing, failing = start_client(sandbox)("/get_reward", **body).json()["rewards"]
    assert passing == 1 and failing < 0.5


def test_requests_that_run_code_are_refused_without_a_sandbox(start_client):
    post, ranking = start_client(), {"task": TASK, "candidates": DOCUMENTS}
    for path, body in [
        ("/v1/rank", ranking | {"run": True}),
        ("/v1/rank", ranking | {"expect": ["double(1) == 2"]}),
        ("/v1/chat/completions", CHAT | {"run": True}),
        ("/v1/responses", {"model": "big", "input": TASK, "best_of": 2, "run": True, "stream": True}),
        ("/score", {"queries": TASK, "documents": DOCUMENTS, "run": True}),
        ("/get_reward?run=true", {"query": [TASK], "prompts": [TASK]}),
        ("/get_reward", {"query": [TASK], "prompts": [TASK], "labels": ["assert double(1)"]}),
    ]:
        error = (response := post(path, **body)).json()["error"]
        assert (response.status_code, error["code"]) == (400, "run_not_allowed") and "--allow-run" in error["message"]
    assert not post.upstream_bodies


def test_invalid_requests_get_status_400(start_client, sandbox):
    post = start_client(sandbox)
    for path, body in [
        ("/score", {"queries": [TASK] * 2, "documents": DOCUMENTS}),
        ("/v1/rerank", {"query": " ", "documents": DOCUMENTS}),
        ("/get_reward", {"query": [TASK] * 2, "prompts": [TASK]}),
        ("/get_reward?run=maybe", {"query": [TASK], "prompts": [TASK]}),
        ("/v1/rank", {"task": TASK, "candidates": DOCUMENTS, "expect": ["double("]}),
        ("/v1/chat/completions", CHAT | {"best_of": None, "run": True}),
    ]:
        assert (response := post(path, **body)).status_code == 400 and response.json()["error"]["message"], path


def test_rank_probabilities_use_the_whole_group(start_client, tiny_probe):
    candidates = [WRONG.replace("2", str(number % 35)) for number in range(40)]
    body = start_client()("/v1/rank", task=TASK, candidates=candidates).json()
    expected = Ranker.load(tiny_probe).rank(TASK, candidates)
    assert [(row["index"], row["probability"]) for row in body["data"]] == [
        (result.index, result.probability) for result in expected
    ]
    assert body["confidence"] == expected[0].confidence is not None


def test_expectation_overrules_the_majority(start_client, sandbox):
    post = start_client(sandbox)
    pick, other, _ = post("/v1/rank", task=TASK, candidates=[WRONG, WRONG, CORRECT], expect="double(3) == 6").json()[
        "data"
    ]
    assert pick["index"] == 2 and other["probability"] == 0 and other["evidence"]["differences"]
    [choice] = post("/v1/chat/completions", **CHAT, run=True, expect=["double(3) == 6"]).json()["choices"]
    assert choice["message"]["content"] == CORRECT and choice["latentcode"]["probability"] == pick["probability"]
    assert choice["latentcode"]["confidence"] and not {"run", "expect"} & post.upstream_bodies[0].keys()
