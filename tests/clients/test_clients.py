import numpy as np
import pytest
import torch
from imblearn.combine import SMOTEENN
from imblearn.over_sampling import ADASYN, SMOTE, SMOTENC, BorderlineSMOTE, RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from flwr_iot.clients import REBALANCERS, Outcome, Rebalancer, RebalancingClient, Training, mlp
from flwr_iot.clients.rebalancing import gan
from flwr_iot.clients.rebalancing.generative import DensityOverSampler

METHODS = [name for name in REBALANCERS if name != "none"]


def rows(normal=120, anomalous=30, apart=1.0):
    y = np.repeat([0, 1], [normal, anomalous])
    return (np.random.default_rng(0).normal(size=(len(y), 3)) + apart * y[:, None]).astype(np.float32), y


def draw(rebalancer, seed=0):
    drawn = rebalancer.draw(np.random.default_rng(seed))
    return drawn.x[drawn.rows], drawn.y[drawn.rows], drawn.outcome


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    ("name", "sampler"),
    [("random", RandomOverSampler), ("undersample", RandomUnderSampler), ("smote", SMOTE), ("adasyn", ADASYN)],
)
def test_every_round_equals_imbalanced_learn(name, sampler, form):
    x, y = rows()
    rebalancer = Rebalancer(form(x), y, name)
    for seed in range(3):
        got_x, got_y, outcome = draw(rebalancer, seed)
        expected_x, expected_y = sampler(random_state=np.random.RandomState(np.random.PCG64(seed))).fit_resample(x, y)
        got, expected = np.c_[got_y, sparse.csr_matrix(got_x).toarray()], np.c_[expected_y, expected_x]
        np.testing.assert_allclose(got[np.lexsort(got.T[::-1])], expected[np.lexsort(expected.T[::-1])], atol=1e-6)
        assert outcome == Outcome.AS_ASKED


@pytest.mark.parametrize("name", METHODS)
def test_classes_come_out_equal_and_each_round_differs(name):
    rebalancer = Rebalancer(*rows(), name)
    (first, y, outcome), (second, _, _), (again, _, _) = (draw(rebalancer, seed) for seed in (0, 1, 0))
    assert outcome == Outcome.AS_ASKED
    assert y.mean() == pytest.approx(0.5, abs=0.03)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize(("name", "searches"), [("smote", 1), ("adasyn", 2)])
def test_neighbours_are_searched_once(name, searches, monkeypatch):
    calls, search = [], NearestNeighbors.kneighbors
    monkeypatch.setattr(NearestNeighbors, "kneighbors", lambda *args, **more: calls.append(1) or search(*args, **more))
    rebalancer = Rebalancer(*rows(), name)
    for seed in range(4):
        draw(rebalancer, seed)
    assert len(calls) == searches


@pytest.mark.parametrize("name", METHODS)
def test_one_class_trains_as_it_is(name):
    _, y, outcome = draw(Rebalancer(*rows(anomalous=0), name))
    assert (len(y), outcome) == (120, Outcome.ONE_CLASS)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        *((name, {"anomalous": 5}, Outcome.TOO_FEW) for name in ("smote", "adasyn", "density", "gan")),
        ("adasyn", {"apart": 100}, Outcome.REFUSED),
        ("adasyn", {"anomalous": 119}, Outcome.REFUSED),
    ],
)
def test_a_method_that_cannot_run_is_counted_and_gives_way_to_copies(name, shape, expected):
    x, y = rows(**shape)
    got, labels, outcome = draw(Rebalancer(x, y, name))
    assert (outcome, np.bincount(labels).tolist()) == (expected, [120, 120])
    assert len(np.unique(got, axis=0)) == len(x)


def test_mode_collapse_is_caught(monkeypatch):
    modes = np.repeat([[-5.0, 0], [0, 5], [5, 0]], 20, axis=0) + np.random.default_rng(0).normal(0, 0.1, (60, 2))
    assert gan.coverage(modes, modes + 0.001) == 1
    assert gan.coverage(modes, modes[:20]) == pytest.approx(1 / 3)
    monkeypatch.setattr(gan, "_sample", lambda generator, count, rng: np.zeros((count, 3)))
    monkeypatch.setattr(gan, "_STEPS", 1)
    assert draw(Rebalancer(*rows(), "gan"))[2] == Outcome.COLLAPSED


@pytest.mark.parametrize("sampler", [DensityOverSampler, gan.GanOverSampler])
def test_generated_rows_are_new_but_keep_to_the_class(sampler):
    x, y = rows(600, 100, apart=5)
    x[:, 2] = np.arange(len(y)) % 3 * 10
    x[-1, 0] = np.nan
    new = sampler(np.array([True, True, False]), 0).fit_resample(x, y)[0][len(y) :]
    assert len(np.unique(new[:, 1])) > 400
    assert set(new[:, 2]) == {0, 10, 20}
    np.testing.assert_allclose(np.nanmean(new[:, :2], axis=0), np.nanmean(x[600:, :2], axis=0), atol=0.4)
    np.testing.assert_allclose(np.nanstd(new[:, :2], axis=0), np.nanstd(x[600:, :2], axis=0), rtol=0.35)


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [(SMOTE(k_neighbors=-1), "k_neighbors"), (SMOTE(sampling_strategy=0.5), "ratio"), (SMOTENC([7]), "features")],
)
def test_a_misconfigured_sampler_is_not_hidden(sampler, cause):
    with pytest.raises(ValueError, match=cause):
        draw(Rebalancer(*rows(121, 79), sampler))


def test_a_users_sampler_is_counted_where_it_cannot_run_or_adds_nothing():
    assert draw(Rebalancer(*rows(anomalous=3), SMOTE()))[2] == Outcome.TOO_FEW
    _, y, outcome = draw(Rebalancer(*rows(apart=100), BorderlineSMOTE()))
    assert (len(y), outcome) == (150, Outcome.UNCHANGED)


def test_any_module_and_sampler_on_windows_of_integers():
    x, y = rows(apart=3)
    windows = (10 * x).astype(int).reshape(-1, 1, 3)
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Conv1d(1, 4, 2), torch.nn.Flatten(), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
    )
    client = RebalancingClient(
        module, windows, y, sampler=SMOTEENN(), training=Training(lr=0.02, batch_size=7, epochs=3)
    )
    assert (draw(client.rebalancer)[0] % 1).any()
    weights, count, metrics = client.fit(client.get_parameters({}), {})
    _, _, counts = client.evaluate(weights, {})
    assert (count, metrics["rebalancing"]) == (150, Outcome.AS_ASKED)
    assert counts["tp"] + counts["tn"] >= 145


def test_fit_counts_rows_before_rebalancing_and_follows_its_seed():
    def fit(client_id=0, **config):
        client = RebalancingClient(module, *rows(), training=Training(epochs=2, batch_size=100), client_id=client_id)
        return client.fit(start, {"server-round": 1, **config})

    module = mlp([3, 4, 1])
    start = [tensor.numpy().copy() for tensor in module.state_dict().values()]
    weights, count, metrics = fit()
    assert (count, metrics["steps"]) == (150, 2 * 3)
    np.testing.assert_array_equal(fit()[0][0], weights[0])
    for other in (fit(1), fit(**{"server-round": 2}), fit(**{"proximal-mu": 50.0})):
        assert not np.array_equal(other[0][0], weights[0])


def test_no_rows_and_bad_labels():
    client = RebalancingClient(mlp([3, 1]), np.zeros((0, 3)), [])
    assert client.fit(client.get_parameters({}), {})[1] == 0
    with pytest.raises(ValueError, match="0 or 1"):
        RebalancingClient(mlp([3, 1]), np.zeros((2, 3)), [-1, 1])
