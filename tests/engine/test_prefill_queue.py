"""How long prompts share a decoder with other requests. The tests count steps and tokens, and time nothing."""

import queue

import pytest
import tiny

from latentcode.backends.local import LocalAuthor
from latentcode.backends.scheduler import ScheduledRequest, Scheduler
from latentcode.engine.decoder import Decoder
from latentcode.engine.model_runner import ModelRunner
from latentcode.engine.requests import DecodeRequest

CHUNK_SIZE = 16
LONG_REQUEST = DecodeRequest(tuple(3 + index % 250 for index in range(400)), 3)


@pytest.fixture
def runner():
    runner = ModelRunner(tiny.create_model("llama"))
    runner.memory_budget.max_pass_tokens = 8 * CHUNK_SIZE
    return runner


@pytest.fixture
def pass_sizes(runner):
    sizes = []
    runner.architecture.blocks[0].register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    return sizes


def create_decoder(runner, batch_size=64):
    return Decoder(runner, (), batch_size, speculative=False, interactive=True)


def count_steps_to_first_token(decoder, sequence):
    return next(step for step in range(1, 200) if sequence in decoder.run_step())


def test_running_stream_gains_a_token_for_each_chunk_of_a_long_prompt(runner, pass_sizes):
    decoder = create_decoder(runner)
    stream = decoder.submit_request(DecodeRequest((2,), 100))
    decoder.run_step()
    step_count = count_steps_to_first_token(decoder, decoder.submit_request(LONG_REQUEST))
    assert step_count == 400 // CHUNK_SIZE == len(stream.tokens) - 1 and max(pass_sizes) == CHUNK_SIZE


@pytest.mark.parametrize("elapsed_steps", [0, 1, 2])
def test_short_request_starts_within_two_steps_and_no_token_is_prefilled_twice(elapsed_steps, runner, pass_sizes):
    decoder = create_decoder(runner)
    long = decoder.submit_request(LONG_REQUEST)
    for _ in range(elapsed_steps):
        decoder.run_step()
    assert count_steps_to_first_token(decoder, decoder.submit_request(DecodeRequest((2, 2, 2), 1))) <= 2
    assert not long.tokens
    list(decoder.run_requests([]))
    assert sum(pass_sizes) == 400 + 3 + 2
    assert long.tokens == next(Decoder(runner, ()).run_requests([LONG_REQUEST]))[1].tokens


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_newer_short_requests_do_not_starve_a_long_prompt(batch_size, runner):
    decoder = create_decoder(runner, batch_size)
    long = decoder.submit_request(LONG_REQUEST)
    for step in range(2 * 400 // CHUNK_SIZE):
        decoder.submit_request(DecodeRequest((100 + step,) * CHUNK_SIZE, 3))
        decoder.run_step()
    assert long.tokens


def test_long_sequence_does_not_reserve_its_length_for_every_slot(runner):
    runner.memory_budget.max_kv_tokens = 9 * 403
    decoder = create_decoder(runner)
    decoder.submit_request(LONG_REQUEST)
    short = [decoder.submit_request(DecodeRequest((2,), 9, seed=seed)) for seed in range(20)]
    decoder.run_step()
    assert all(sequence.tokens for sequence in short)


def test_sequences_that_exceed_the_memory_budget_run_one_at_a_time(runner):
    runner.memory_budget.max_kv_tokens = 1
    finished = create_decoder(runner).run_requests([LONG_REQUEST, DecodeRequest((2,), 2), LONG_REQUEST])
    assert [index for index, _ in finished] == [0, 1, 2]


def test_cancelled_prefill_releases_its_cache(runner):
    decoder = create_decoder(runner)
    long = decoder.submit_request(LONG_REQUEST)
    decoder.run_step()
    decoder.cancel_sequence(long)
    assert decoder.run_step() == [] and not decoder.is_busy and not decoder._waiting._prefills


def test_scheduler_finishes_a_newer_short_request_before_a_long_prompt_starts(engine):
    scheduler, updates, short_request = Scheduler(LocalAuthor(engine)), queue.SimpleQueue(), DecodeRequest((2,), 3)
    scheduler.submit_requests([ScheduledRequest(request, updates.put) for request in (LONG_REQUEST, short_request)])
    earlier = list(iter(lambda: updates.get(timeout=60).request, LONG_REQUEST))
    scheduler.close()
    assert earlier == [short_request] * 3
