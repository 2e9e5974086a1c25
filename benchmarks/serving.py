"""Benchmark the server: concurrent against sequential clients, `/v1/rank` against the library, and a mixed load.

With --load-seconds only the load test runs. It exercises the server, so any --model and --probe will do.
"""

import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
from common import load_candidates, parse_arguments, time_call, use_empty_cache

from latentcode import Ranker, load_tasks
from latentcode.languages.prompts import format_generation_prompt

CLIENT_COUNT = 8


@contextmanager
def start_server(*options):
    command = [sys.executable, "-m", "latentcode", "serve", "--port", "0", "--probe", "small", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            with httpx.Client(base_url=url, timeout=600) as client:
                yield client, client.get("/models").json()["data"][0]["id"], psutil.Process(process.pid)
        finally:
            process.terminate()
            print(process.stderr.read(), end="")


def build_chat_body(model, prompt, **fields):
    return {"model": model, "messages": [{"role": "user", "content": prompt}], **fields}


def compare_concurrency(client, model, data):
    tasks = list(load_tasks(data / "tasks/MbppPlus-v0.2.0.jsonl.gz"))[5::40][:CLIENT_COUNT]

    def request_completion(task):
        body = build_chat_body(model, format_generation_prompt(task), temperature=0, max_tokens=48)
        return client.post("/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    client.post("/chat/completions", json=build_chat_body(model, "Warm up.", max_tokens=2))
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        (sequential_seconds, first), (batched_seconds, second) = (
            time_call(lambda: list(map(request_completion, tasks))),
            time_call(lambda: list(pool.map(request_completion, tasks))),
        )
    equal_count = sum(a == b for a, b in zip(first, second, strict=True))
    print(
        f"{CLIENT_COUNT} requests: {sequential_seconds:.1f} s sequential, {batched_seconds:.1f} s concurrent, "
        f"{sequential_seconds / batched_seconds:.1f}x; {equal_count} equal",
        flush=True,
    )


def compare_rank_overhead(client, data):
    """The library and the server have separate caches, and each ranks a task once."""
    ranker, seconds = Ranker.load("small"), Counter()
    ranker.engine.model_runner.compress_weights()  # as the server has
    with use_empty_cache():
        for index, (task, codes) in enumerate(load_candidates(data)[:5]):
            runners = {
                "library": lambda task=task, codes=codes: ranker.rank(task.prompt, codes),
                "server": lambda task=task, codes=codes: client.post(
                    "/rank", json={"task": task.prompt, "candidates": codes}
                ).raise_for_status(),
            }
            for name in sorted(runners, reverse=index % 2):
                seconds[name] += time_call(runners[name])[0] * bool(index)  # the first task warms both up
    overhead = seconds["server"] / seconds["library"] - 1
    print(f"rank, 4 tasks x 8: library {seconds['library']:.1f} s, server {overhead:+.1%}")


def run_load_test(client, model, process, seconds, pause):
    valid_bodies = [build_chat_body(model, f"Task {n}. " * n, seed=n, n=1 + n % 2, max_tokens=6) for n in range(1, 13)]

    def get_texts(response):
        return [choice["message"]["content"] for choice in response.json()["choices"]]

    expected = [get_texts(client.post("/chat/completions", json=body)) for body in valid_bodies]

    def send_chat(rng):
        index = rng.randrange(len(valid_bodies))
        response = client.post("/chat/completions", json=valid_bodies[index])
        return "MISMATCH" if response.is_success and get_texts(response) != expected[index] else response.status_code

    def send_stream(rng):
        index = rng.randrange(len(valid_bodies))
        response = client.post("/chat/completions", json=valid_bodies[index] | {"stream": True})
        deltas = [
            json.loads(line[6:])["choices"][0] for line in response.text.split("\n") if line.startswith("data: {")
        ]
        text = "".join(choice["delta"].get("content", "") for choice in deltas if choice["index"] == 0)
        return "MISMATCH" if response.is_success and text != expected[index][0] else response.status_code

    def send_rank(rng):
        candidates = [f"def f(x):\n    return x + {rng.random()}" for _ in range(3)]
        return client.post("/rank", json={"task": "Add.", "candidates": candidates}).status_code

    def send_best_of(rng):
        return client.post(
            "/chat/completions", json=rng.choice(valid_bodies) | {"best_of": 3, "safe": True}
        ).status_code

    def send_malformed(rng):
        value = rng.choice([None, -1, 1e99, 1e-300, "", "\0é", [], [[]], {}, {"a": 1}, True, [{"role": "tool"}]])
        field = rng.choice(["model", "messages", "n", "stop", "seed", "top_p", "temperature", "tools", "best_of", "x"])
        content = json.dumps(rng.choice(valid_bodies) | {field: value}).encode()
        content = rng.choice([content, content, content[: rng.randrange(len(content))], rng.randbytes(50)])
        return client.post(rng.choice(["/chat/completions"] * 3 + ["/rank"]), content=content).status_code

    def send_oversized(rng):
        return client.post(
            "/chat/completions", json=build_chat_body(model, "x y " * rng.choice([40_000, 600_000]))
        ).status_code

    def send_and_disconnect(rng):
        content = json.dumps(build_chat_body(model, "Go on.", n=4, max_tokens=1000, stream=rng.random() < 0.5)).encode()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(head.encode() + content[: rng.choice([10, None, None])])
            time.sleep(rng.random() / 10)
        return "disconnected"

    def run_client(seed):
        rng, outcomes = random.Random(seed), Counter()
        while time.monotonic() < deadline:
            send = rng.choice(
                [
                    send_chat,
                    send_chat,
                    send_stream,
                    send_rank,
                    send_best_of,
                    send_malformed,
                    send_malformed,
                    send_oversized,
                    send_and_disconnect,
                ]
            )
            outcomes[send.__name__, send(rng)] += 1
            time.sleep(rng.expovariate(1 / pause))
        return outcomes

    deadline, megabytes = time.monotonic() + seconds, []
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        results = pool.map(run_client, range(CLIENT_COUNT))
        for _ in range(10):
            time.sleep(seconds / 10)
            megabytes.append(process.memory_info().rss >> 20)
        outcomes = sum(results, Counter())
    print(f"{outcomes.total()} requests: {dict(sorted(outcomes.items(), key=str))}")
    print(f"memory in MB, at each tenth: {megabytes}")


if __name__ == "__main__":
    options = parse_arguments(__doc__, load_seconds=0, pause=0.2, model="", probe="")
    flags = [
        part for name in ("model", "probe") if getattr(options, name) for part in (f"--{name}", getattr(options, name))
    ]
    with use_empty_cache(), start_server(*flags) as (http_client, model_name, server_process):
        if options.load_seconds:
            run_load_test(http_client, model_name, server_process, options.load_seconds, options.pause)
        else:
            compare_concurrency(http_client, model_name, options.data)
            compare_rank_overhead(http_client, options.data)
