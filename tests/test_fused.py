"""The fused trainer against torch autograd."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from flwr_iot.clients.network import initial_weights, mlp, weight_names
from flwr_iot.clients.trainers.fused import FusedTrainer
from flwr_iot.clients.trainers.torch_trainer import TorchTrainer
from flwr_iot.clients.training import Training, TrainRequest


def make_rows(form, count, width, rng):
    if form == "dense":
        return rng.normal(size=(count, width)).astype(np.float32)
    one_hot = np.zeros((2, count, width), np.float32)
    np.put_along_axis(one_hot, rng.integers(width // 3, size=(2, count, 3)) + np.arange(3) * (width // 3), 1, axis=2)
    mix = rng.random((count, 1), np.float32) if form == "interpolated" else 0
    return sparse.csr_matrix(one_hot[0] + mix * (one_hot[1] - one_hot[0]))


def assert_matches_autograd(widths, form, training, count=53, bias=0.0, frozen=(), corrected=False):
    rng = np.random.default_rng(1)
    x = make_rows(form, count, widths[0], rng)
    if training.loss in ("binary", "multiclass"):
        y = rng.integers(max(2, widths[-1]), size=count)
    else:
        y = rng.normal(size=(count, widths[-1]))
    start = [array + rng.normal(0, 0.01, array.shape).astype(np.float32) for array in initial_weights(widths, rng)]
    start[1::2] = [array + np.float32(bias) for array in start[1::2]]
    correction = [rng.normal(0, 0.01, array.shape).astype(np.float32) for array in start] if corrected else None
    request = TrainRequest(start, x, y, np.tile(np.arange(count), 2), training, 7, correction, None, frozenset(frozen))
    fused, reference = FusedTrainer(widths), TorchTrainer(mlp(widths))
    results = [trainer.train([request])[0] for trainer in (fused, reference)]
    ours, theirs = (result.weights for result in results)
    for got, expected in zip(*(result.mean_gradient or [] for result in results), strict=True):
        assert np.linalg.norm(got - expected) <= 2e-3 * np.linalg.norm(expected)
    for before, got, expected in zip(start, ours, theirs, strict=True):
        assert np.linalg.norm(got - expected) <= 2e-3 * np.linalg.norm(expected - before) + 1e-7
    assert np.linalg.norm(theirs[0] - start[0]) > 1e-4
    np.testing.assert_allclose(fused.predict(theirs, x), reference.predict(theirs, x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("form", ["one-hot", "interpolated", "dense"])
@pytest.mark.parametrize(("loss", "outputs"), [("binary", 1), ("multiclass", 5), ("mse", 1), ("mse", 19), ("mae", 1)])
@pytest.mark.parametrize("optimizer", ["rmsprop", "adam", "sgd"])
def test_matches_autograd_with_a_short_last_batch(optimizer, loss, outputs, form):
    lr = 0.05 if optimizer == "sgd" else 0.001
    assert_matches_autograd([30, 21, 50, outputs], form, Training(loss, optimizer, lr, epochs=1, batch_size=19))


@pytest.mark.parametrize("form", ["one-hot", "dense"])
@pytest.mark.parametrize(
    ("widths", "batch"),
    [([3, 1], 7), ([6, 3, 1], 1), ([264, 132, 132, 1], 100), ([200, 256, 17, 64, 170, 1], 333), ([9, 16, 1], 5000)],
)
def test_matches_autograd_at_any_shape(widths, batch, form):
    assert_matches_autograd(widths, form, Training("binary", "sgd", 0.1, epochs=1, batch_size=batch), count=401)


@pytest.mark.parametrize("optimizer", ["rmsprop", "sgd"])
@pytest.mark.parametrize("widths", [[30, 132, 132, 1], [30, 70, 256, 100, 1], [30, 90, 21, 1], [30, 160, 90, 3]])
@pytest.mark.parametrize("bias", [-0.05, 0.1, 1.0])
def test_matches_autograd_however_many_units_are_active(bias, widths, optimizer):
    training = Training("mse", optimizer, 0.003 if optimizer == "sgd" else 0.0002, epochs=1, batch_size=40)
    assert_matches_autograd(widths, "one-hot", training, count=91, bias=bias)


@pytest.mark.parametrize("extra", [{"proximal_mu": 2.0}, {"clip_norm": 0.05}])
def test_matches_autograd_with_proximal_term_or_clipping(extra):
    assert_matches_autograd([30, 20, 20, 1], "dense", Training("binary", "sgd", 0.1, 2, 20, **extra))


def test_matches_autograd_with_a_correction_and_frozen_arrays():
    training = Training("binary", "sgd", 0.1, 2, 20, clip_norm=0.1)
    assert_matches_autograd([30, 20, 20, 1], "dense", training, frozen=(2, 5), corrected=True)


def train(trainer, start, x, y, rows, training):
    return trainer.train([TrainRequest(start, x, y, rows, training, 0)])[0].weights


@pytest.mark.parametrize("widths", [[5, 7, 7, 1], [5, 90, 70, 100, 1], [5, 128, 90, 3]])
def test_a_diverged_client_leaves_nothing_behind_for_the_next(widths):
    rng = np.random.default_rng(0)
    x, y = make_rows("dense", 90, 5, rng), rng.normal(size=(90, widths[-1]))
    start, orders = initial_weights(widths, rng), np.arange(90)
    start[-3] += 0.5  # most units active
    trainer, calm = FusedTrainer(widths), Training("mse", "sgd", 0.01, batch_size=40)
    before = train(trainer, start, x, y, orders, calm)
    assert not np.isfinite(train(trainer, start, x, y, orders, Training("mse", "sgd", 1e9, batch_size=40))[-1]).all()
    for got, expected in zip(train(trainer, start, x, y, orders, calm), before, strict=True):
        np.testing.assert_array_equal(got, expected)


def test_shapes_are_checked_before_compiled_code_runs():
    trainer, start = FusedTrainer([4, 3, 1]), initial_weights([4, 3, 1], np.random.default_rng(0))
    x = np.zeros((6, 4), np.float32)
    with pytest.raises(ValueError, match="takes 4 inputs"):
        trainer.predict(start, x[:, :3])
    with pytest.raises(ValueError, match="do not fit"):
        train(trainer, start, x, np.zeros(5), np.arange(6), Training())
    with pytest.raises(IndexError):
        train(trainer, start, x, np.zeros(6), np.arange(7), Training())


def test_weight_names_are_the_torch_modules():
    assert weight_names([4, 3, 2, 1]) == list(mlp([4, 3, 2, 1]).state_dict())


@pytest.mark.parametrize(("cpu", "features", "lanes"), [("generic", "", 4), ("haswell", "+avx,+avx2,+fma", 8)])
def test_other_processors_from_an_unwritable_install(cpu, features, lanes, tmp_path):
    if cpu == "haswell" and not np._core._multiarray_umath.__cpu_features__.get("AVX2"):
        pytest.skip("this processor cannot run AVX2 code")
    install = tmp_path / "install"
    shutil.copytree(Path(__file__).parents[1] / "flwr_iot", install / "flwr_iot", ignore=lambda *_: ["__pycache__"])
    # Permissions do not stop root; a file in the cache folder's place stops everyone.
    (install / "flwr_iot/clients/trainers/fused/__pycache__").touch()
    script = f"""
import test_fused as t, flwr_iot.clients.trainers.fused.simd as simd
assert simd.LANES == {lanes} and simd.__file__.startswith({str(install)!r})
for form in ("interpolated", "dense"):
    t.assert_matches_autograd([170, 132, 21, 5], form, t.Training("multiclass", "adam", 0.001, 1, 20))
    t.assert_matches_autograd([30, 133, 67, 1], form, t.Training("binary", "sgd", 0.05, 1, 40), bias=0.3)
"""
    environment = {
        "NUMBA_CPU_NAME": cpu,
        "NUMBA_CPU_FEATURES": features,
        "PYTHONPATH": str(Path(__file__).parent),
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    subprocess.run([sys.executable, "-c", script], cwd=install, env=os.environ | environment, check=True)
    assert [path for path in tmp_path.rglob("*.nbi") if install not in path.parents]
