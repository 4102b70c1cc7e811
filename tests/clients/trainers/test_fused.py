"""The fused trainer against torch autograd, and its compiled code's cache."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numba import types
from scipy import sparse, special
from trainer_cases import (
    FORMS,
    assert_identical,
    assert_same_training,
    make_request,
    make_rows,
    make_targets,
    noise_like,
)

from flwr_iot import clients
from flwr_iot.clients.network import mlp, weight_names
from flwr_iot.clients.trainers.fused import FusedTrainer
from flwr_iot.clients.trainers.fused.compiling import compiled
from flwr_iot.clients.trainers.torch_trainer import TorchTrainer
from flwr_iot.clients.training import Training, TrainRequest

RATES = {"rmsprop": 0.001, "adam": 0.001, "sgd": 0.05}


def train(widths, request):
    return FusedTrainer(widths).train([request])[0]


def assert_matches_autograd(widths, request, got=None):
    reference = TorchTrainer(mlp(widths))
    expected = reference.train([request])[0]
    assert_same_training(request, got or train(widths, request), expected)
    moved = [(after != before).any() for after, before in zip(expected.weights, request.weights, strict=True)]
    assert any(moved) == (len(request.frozen) < len(moved))
    outputs = (each.predict(expected.weights, request.x, request.rows) for each in (FusedTrainer(widths), reference))
    np.testing.assert_allclose(*outputs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("loss", "outputs"), [("binary", 1), ("multiclass", 5), ("mse", 1), ("mse", 19), ("mae", 1)])
@pytest.mark.parametrize("optimizer", RATES)
def test_matches_autograd_with_a_short_last_batch(optimizer, loss, outputs, form):
    widths = [30, 85, 50, outputs]
    assert_matches_autograd(widths, make_request(widths, form, Training(loss, optimizer, RATES[optimizer], 2, 19)))


@pytest.mark.parametrize("form", ["one-hot", "history", "dense"])
@pytest.mark.parametrize(
    ("widths", "batch"),
    [
        ([9, 1], 7),
        ([20, 300], 16),
        ([6, 3, 1, 1], 1),
        ([264, 132, 132, 1], 100),
        ([530, 256, 256, 1], 32),
        ([40, 66, 98, 7], 16),
        ([200, 256, 17, 64, 170, 1], 333),
        ([9, 16, 1], 5000),
    ],
)
def test_matches_autograd_at_any_shape(widths, batch, form):
    training = Training("binary", "sgd", 0.1, 1, batch, clip_norm=0.3)
    assert_matches_autograd(widths, make_request(widths, form, training, count=min(401, 9 * batch + 2)))


@pytest.mark.parametrize("outputs", [1, 3])
def test_matches_autograd_with_more_rows_and_units_than_one_block_holds(outputs):
    widths = [9, 70, 530, outputs]
    assert_matches_autograd(widths, make_request(widths, "dense", Training("mse", "sgd", 0.1, 1, 700), count=900))


@pytest.mark.parametrize(("loss", "outputs"), [("binary", 1), ("binary", 19), ("multiclass", 3), ("multiclass", 37)])
@pytest.mark.parametrize("scale", [1, 10, 300])
def test_the_gradient_of_a_loss_is_right_to_float32_for_logits_of_any_size(scale, loss, outputs):
    rng = np.random.default_rng(0)
    logits = (scale * rng.normal(size=(64, outputs))).astype(np.float32)
    y = make_targets(loss, 64, outputs, rng)
    # Each row has an input of its own, so its weights are its logits.
    start, training = [logits.T, np.zeros(outputs, np.float32)], Training(loss, "sgd", 0, 1, 64)
    request = TrainRequest(start, np.eye(64, dtype=np.float32), y, np.arange(64), training, 0, correction=start)
    exact = logits.astype(np.float64)
    if loss == "binary":
        errors = (special.expit(exact) - y) / outputs
    else:
        errors = special.softmax(exact, 1) - np.eye(outputs)[y]
    np.testing.assert_allclose(64 * train([64, outputs], request).mean_gradient[0].T, errors, rtol=0, atol=3e-7)


@pytest.mark.parametrize("optimizer", ["rmsprop", "sgd"])
@pytest.mark.parametrize("widths", [[30, 132, 132, 1], [30, 70, 256, 100, 1], [30, 90, 21, 1], [30, 160, 90, 3]])
@pytest.mark.parametrize("bias", [-0.05, 0.1, 1.0])
def test_matches_autograd_however_many_units_are_active(bias, widths, optimizer):
    training = Training("mse", optimizer, 0.003 if optimizer == "sgd" else 0.0002, epochs=2, batch_size=40)
    assert_matches_autograd(widths, make_request(widths, "one-hot", training, count=91, bias=bias))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("optimizer", ["rmsprop", "adam", "sgd"])
@pytest.mark.parametrize("widths", [[30, 132, 132, 1], [30, 21, 1], [30, 1]])
def test_matches_autograd_where_some_rows_or_all_are_learnt(widths, optimizer, form):
    request = make_request(widths, form, Training("binary", optimizer, 0.001, epochs=2, batch_size=40), count=91)
    request.weights[-1] += 40  # so that float32 is sure of every anomaly
    assert 0.1 < request.y[request.rows].mean() < 0.9
    assert_matches_autograd(widths, request)
    assert_identical(train(widths, replace(request, y=np.ones_like(request.y))).weights, request.weights)


@pytest.mark.parametrize("form", ["dense", "history"])
@pytest.mark.parametrize("optimizer", RATES)
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize(("proximal_mu", "clip_norm"), [(0, 0), (0, 0.05), (2, 0), (2, 0.2)])
def test_matches_autograd_with_a_correction_an_anchor_or_clipping(proximal_mu, clip_norm, corrected, optimizer, form):
    widths, training = [60, 90, 20, 1], Training("binary", optimizer, RATES[optimizer], 2, 8, proximal_mu, clip_norm)
    request = make_request(widths, form, training, count=29, corrected=corrected)
    shifts = noise_like(request.weights, np.random.default_rng(0))
    anchor = [array + shift for array, shift in zip(request.weights, shifts, strict=True)] if clip_norm else None
    assert_matches_autograd(widths, replace(request, anchor=anchor))


def test_the_mean_gradient_survives_a_rate_too_small_to_move_the_weights():
    widths = [30, 20, 1]
    request = make_request(widths, "one-hot", Training("mse", "sgd", 1e-9, 2, 8), corrected=True)
    assert_matches_autograd(widths, request)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("frozen", [{0}, {0, 1}, {0, 1, 2, 3}, {2, 5}, {4, 5}, {0, 1, 2, 3, 4, 5}])
def test_frozen_arrays_stay_and_count_for_nothing_in_clipping(frozen, outputs):
    widths, training = [30, 90, 40, outputs], Training("mse", "sgd", 0.1, 2, 16, clip_norm=0.1)
    request = make_request(widths, "history", training, corrected=True, frozen=frozenset(frozen))
    assert_matches_autograd(widths, request)
    got = train(widths, request)
    assert_identical([got.weights[index] for index in frozen], [request.weights[index] for index in frozen])


def test_a_dense_column_that_a_row_also_stores_earlier_counts_twice():
    widths = [12, 9, 1]
    request = make_request(widths, "dense", Training("mse", "rmsprop", 0.001, 2, 8))
    count = len(request.y)
    places = np.tile([10, *range(4, 12)], count)
    x = sparse.csr_matrix((request.x[:, :9].ravel(), places, np.arange(count + 1) * 9), (count, 12))
    assert_matches_autograd(widths, replace(request, x=x))


@pytest.mark.parametrize("convert", [np.asfortranarray, np.float64, lambda x: sparse.csr_matrix(x, dtype=np.float64)])
def test_takes_tables_in_other_layouts(convert):
    widths = [7, 9, 1]
    request = make_request(widths, "dense", Training(epochs=2, batch_size=8))
    assert_matches_autograd(widths, replace(request, x=convert(request.x)))


@pytest.mark.parametrize("form", ["dense", "history", "ragged"])
@pytest.mark.parametrize("widths", [[21, 7, 1, 1], [21, 90, 70, 100, 1], [21, 128, 128, 1], [21, 128, 90, 3]])
@pytest.mark.parametrize("batch", [16, 40])
def test_a_diverged_client_leaves_nothing_behind_for_the_next(batch, widths, form):
    calm = make_request(widths, form, Training("mse", "adam", 0.001, 2, batch, 0.1, 2), 90, bias=0.5, corrected=True)
    wild = replace(calm, y=calm.y * np.nan, rows=calm.rows[:77], seed=1)
    before, diverged, after = FusedTrainer(widths).train([calm, wild, calm])
    assert np.isnan(diverged.weights[-1]).all()
    assert_identical(after.weights + after.mean_gradient, before.weights + before.mean_gradient)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("widths", [[60, 132, 132, 1], [60, 200, 90, 5]])
def test_a_prediction_does_not_depend_on_the_rows_beside_it(widths, form):
    request, trainer = make_request(widths, form, Training(), count=200), FusedTrainer(widths)
    together = trainer.predict(request.weights, request.x)
    for rows in (np.array([7]), np.arange(16), np.arange(399, 0, -7), np.arange(0)):
        np.testing.assert_array_equal(trainer.predict(request.weights, request.x, rows), together[rows])


def test_shapes_are_checked_before_compiled_code_runs():
    trainer, request = FusedTrainer([4, 3, 1]), make_request([4, 3, 1], "dense", Training())
    with pytest.raises(ValueError, match="takes 4 inputs"):
        trainer.predict(request.weights, request.x[:, :3])
    with pytest.raises(ValueError, match="do not fit"):
        trainer.train([replace(request, y=np.zeros(5))])
    with pytest.raises(ValueError, match="expects weights"):
        trainer.train([replace(request, correction=request.weights[::-1])])
    wide, batch = FusedTrainer([1 << 16, 1]), Training(batch_size=1 << 15)
    x, rows = make_rows("ragged", 4, 1 << 16, np.random.default_rng(0)), np.zeros(1 << 15, int)
    with pytest.raises(ValueError, match="smaller batches"):
        wide.train([replace(request, x=x, y=np.zeros(4), rows=rows, training=batch)])


def test_weight_names_are_the_torch_modules():
    assert weight_names([4, 3, 2, 1]) == list(mlp([4, 3, 2, 1]).state_dict())


# Code for 16 lanes runs here as pairs of AVX2 vectors.
CHILD = """
import pickle, sys
from numba.core.registry import cpu_target
codegen = cpu_target.target_context.codegen()
triple, cpu, features = codegen.magic_tuple()
codegen.magic_tuple = lambda: (triple, cpu, features + sys.argv[1])
from flwr_iot.clients.trainers.fused import FusedTrainer, compile_kernels, simd, trainer
layouts, make = [], trainer.Layout
trainer.Layout = lambda *shape: layouts.append(make(*shape)) or layouts[-1]
announced = []
compile_kernels(lambda: announced.append(True))
results = [FusedTrainer(widths).train([request])[0] for widths, request in pickle.load(sys.stdin.buffer)]
assert not any(buffer[-16:].any() for layout in layouts for buffer in layout._owned), "written past its end"
pickle.dump((simd.LANES, len(announced), results), sys.stdout.buffer)
"""


def train_in_another_process(cases, root, feature="", **environment):
    command, given = [sys.executable, "-c", CHILD, feature], pickle.dumps(cases)
    done = subprocess.run(
        command, input=given, stdout=subprocess.PIPE, cwd=root, env=os.environ | environment, check=True
    )
    return pickle.loads(done.stdout)


@pytest.fixture(scope="module")
def cases():
    trainings = [
        ([170, 132, 21, 5], Training("multiclass", "adam", 0.001, 1, 20)),
        ([30, 160, 48, 1], Training("mse", "sgd", 0.01, 1, 9)),
        ([30, 133, 67, 1], Training("binary", "rmsprop", 0.001, 1, 40)),
        ([30, 250, 260, 1], Training("mae", "sgd", 0.05, 1, 16, clip_norm=1)),
    ]
    return [(widths, make_request(widths, form, training)) for widths, training in trainings for form in FORMS]


def test_another_process_loads_the_cached_code_and_gets_the_same_bits(cases):
    ours = [train(*case) for case in cases]
    _, announced, theirs = train_in_another_process(cases[::-1], Path(clients.__file__).parents[2])
    assert not announced
    for got, expected in zip(theirs[::-1], ours, strict=True):
        assert_identical(got.weights, expected.weights)


@pytest.mark.parametrize(("cpu", "features", "lanes"), [("generic", "", 4), ("haswell", "+avx,+avx2,+fma", 16)])
def test_other_vector_widths_from_an_unwritable_install(cpu, features, lanes, cases, tmp_path):
    if cpu == "haswell" and not np._core._multiarray_umath.__cpu_features__.get("AVX2"):
        pytest.skip("this processor cannot run AVX2 code")
    install, home = tmp_path / "install", tmp_path / "home"
    package = shutil.copytree(
        Path(clients.__file__).parent, install / "flwr_iot/clients", ignore=lambda *_: ["__pycache__"]
    )
    for folder in (package, package.parent):
        (folder / "__init__.py").write_text("")
    # Permissions do not stop root; a file in a folder's place stops everyone.
    (package / "trainers/fused/__pycache__").touch()
    has_home = lanes == 16
    home.mkdir() if has_home else home.touch()
    got, announced, results = train_in_another_process(
        cases, install, ",+avx512f" * (lanes == 16), NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features,
        HOME=str(home), XDG_CACHE_HOME=str(home / "cache"), NUMBA_CACHE_DIR="",
    )  # fmt: skip
    assert (got, announced) == (lanes, 1)
    assert {home in path.parents for path in tmp_path.rglob("*.nbi")} == ({True} if has_home else set())
    for case, result in zip(cases, results, strict=True):
        assert_matches_autograd(*case, result)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_cache_file_is_compiled_again_and_replaced(kept, pattern, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def compiles():
        announced = []
        kernel = compiled(lambda number: 2 * number, (types.int64,), lambda: announced.append(True))
        assert kernel(21) == 42
        return bool(announced)

    assert (compiles(), compiles()) == (True, False)
    (file,) = tmp_path.rglob(pattern)
    os.truncate(file, int(kept * file.stat().st_size))
    assert (compiles(), compiles()) == (True, False)
