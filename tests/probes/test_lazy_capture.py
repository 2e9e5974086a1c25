import numpy as np

from latentcode.engine.passages import Passage
from latentcode.probes import activations
from latentcode.probes.config import AS_WRITTEN, ProbeConfig


def test_next_batch_is_built_between_the_results_of_the_current_one(engine, monkeypatch):
    monkeypatch.setattr(activations, "_get_batch_size", lambda *_: 2)
    config, events = ProbeConfig(framing=AS_WRITTEN, readouts=("mean",), layers=(2,)), []
    passages = [Passage([3 + index] * 4, ((0, 4),)) for index in range(6)]

    def create_passage(index):
        events.append(f"create {index}")
        return None if index == 5 else passages[index]

    results = {}
    for index, result in activations.capture_lazily(engine, config, "ababab", create_passage):
        events.append(f"result {index}")
        results[index] = result.states
    assert events[:6] == ["create 0", "create 2", "result 0", "create 4", "result 2", "create 1"]
    assert sorted(results) == [0, 1, 2, 3, 4]
    for index, expected in activations.capture_passages(engine, config, passages[:5]):
        np.testing.assert_array_equal(results[index], expected.states)
