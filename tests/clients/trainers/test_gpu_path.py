"""Whole runs through the GPU's trainer, which is put in the place of the CPU's."""

import numpy as np
import pytest

from flwr_iot.clients.trainers import compiled
from flwr_iot.clients.trainers.cohort import CohortTrainer

SHORT = {"partition": "quantity", "optimizer": "sgd", "lr": 0.05, "local_epochs": 1, "hidden": "8", "rounds": 2}


@pytest.mark.parametrize(
    ("more", "stays_on_the_device"),
    [({"strategy": "best-local"}, True), ({"strategy": "fedprox"}, True), ({"strategy": "scaffold"}, False)],
)
def test_it_gives_the_fused_trainers_run(run, monkeypatch, more, stays_on_the_device):
    fetches = []

    class Watched(CohortTrainer):
        def train(self, requests):
            fetches.append(len(requests))
            return super().train(requests)

    monkeypatch.setattr(compiled, "CompiledTrainer", lambda module, expected_steps: Watched(module))
    fused, together = (run(**SHORT, **more, trainer=name).model.weights for name in ("fused", "cohort"))
    for name, expected in fused.items():
        np.testing.assert_allclose(together[name], expected, atol=2e-4)
    assert (not fetches) == stays_on_the_device
