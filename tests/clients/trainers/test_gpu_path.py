"""Whole runs through the GPU's trainer, which is put in the place of the CPU's."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from flwr_iot.clients.trainers import compiled
from flwr_iot.clients.trainers.cohort import CohortTrainer
from flwr_iot.device.cohort import Cohort
from flwr_iot.engines.pool import LocalPool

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


def test_a_server_with_no_gpu_runs_clients_on_a_clusters(run, monkeypatch):
    """This process stands for the cluster too, and only its cohorts may ask for the device."""
    asked, make = [], Cohort.__init__

    def on_the_cluster(cohort, federation, *more):
        asked.append(federation.local.device)
        make(cohort, replace(federation, local=replace(federation.local, device="cpu", trainer="fused")), *more)

    monkeypatch.setattr(Cohort, "__init__", on_the_cluster)
    monkeypatch.setattr("flwr_iot.simulation.open_pool", lambda *_: nullcontext(LocalPool()))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    settings = SHORT | {"strategy": "best-local", "compare": True}
    remote = run(**settings, engine="ray", ray_address="127.0.0.1:1", device="cuda")
    assert asked[0] == "cuda"
    assert remote.holdout == run(**settings).holdout
