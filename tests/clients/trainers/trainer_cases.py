"""Requests for the trainers' tests, and the comparison with torch autograd."""

import numpy as np
from scipy import sparse

from flwr_iot.clients.network import initial_weights
from flwr_iot.clients.training import TrainRequest

FORMS = ("dense", "one-hot", "quantiles", "history", "ragged")


def make_rows(form, count, width, rng):
    if form == "dense":
        return rng.normal(size=(count, width)).astype(np.float32)
    if form == "ragged":  # unsorted, with empty rows and inputs that are stored twice
        starts = np.append(0, rng.integers(0, 6, count).cumsum())
        places = rng.integers(width, size=starts[-1])
        return sparse.csr_matrix((rng.normal(size=starts[-1]).astype(np.float32), places, starts), (count, width))
    if form == "history":
        parts = [make_rows("quantiles", count, width - width // 3, rng), make_rows("dense", count, width // 3, rng)]
        return sparse.hstack([parts[0], sparse.csr_matrix(parts[1])], "csr")
    one_hot = np.zeros((2, count, width), np.float32)
    np.put_along_axis(one_hot, rng.integers(width // 3, size=(2, count, 3)) + np.arange(3) * (width // 3), 1, axis=2)
    mix = rng.random((count, 1), np.float32) if form == "quantiles" else 0
    return sparse.csr_matrix(one_hot[0] + mix * (one_hot[1] - one_hot[0]))


def make_targets(loss, count, outputs, rng):
    if loss == "multiclass":
        return rng.integers(outputs, size=count)
    return rng.integers(2, size=(count, outputs)) if loss == "binary" else rng.normal(size=(count, outputs))


def noise_like(arrays, rng, spread=0.01):
    return [np.asarray(rng.normal(0, spread, array.shape), array.dtype) for array in arrays]


def make_request(widths, form, training, count=53, bias=0.0, corrected=False, **more):
    """A client with `count` rows of a larger table, some of them repeated."""
    rng = np.random.default_rng(1)
    x, y = make_rows(form, 2 * count, widths[0], rng), make_targets(training.loss, 2 * count, widths[-1], rng)
    start = initial_weights(widths, rng)
    start = [array + noise for array, noise in zip(start, noise_like(start, rng), strict=True)]
    start[1::2] = [array + np.float32(bias) for array in start[1::2]]
    correction = noise_like(start, rng) if corrected else None
    return TrainRequest(start, x, y, rng.integers(2 * count, size=count), training, (1 << 63) - 5, correction, **more)


def assert_same_training(request, got, expected):
    """Each array must agree to a small share of how far it moved."""
    for before, ours, theirs in zip(request.weights, got.weights, expected.weights, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs - before) + 2e-7 * (ours != before).any()
    assert (got.mean_gradient is None) == (expected.mean_gradient is None) == (request.correction is None)
    for ours, theirs in zip(got.mean_gradient or [], expected.mean_gradient or [], strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs) + 1e-5 * theirs.any()


def assert_identical(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
