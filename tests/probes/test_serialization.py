"""Files as a release saved them, made with a tiny random model. They are never written again."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from latentcode import Probe
from latentcode.agents import Monitor
from latentcode.steering import Vectors


@pytest.mark.parametrize(
    ("artifact_type", "name"), [(Probe, "1.probe"), (Vectors, "1.vectors"), (Monitor, "1.agent-probe")]
)
def test_released_format_loads_with_all_weights_and_metadata(artifact_type, name):
    path = Path(__file__).parent / "stored" / name
    artifact = artifact_type.load(path)
    with safe_open(path, "numpy") as file:
        np.testing.assert_array_equal(artifact.weights, file.get_tensor("weights"))
        assert (
            json.loads(file.metadata()["card"]).items()
            <= json.loads(artifact.card.model_dump_json(exclude_unset=True)).items()
        )
