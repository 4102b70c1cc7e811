"""The contract that all trainers keep, and the cohort trainer against the torch trainer."""

import shutil
from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch import nn
from torch._inductor.exc import InvalidCxxCompiler
from trainer_cases import FORMS, assert_identical, assert_same_training, make_request, make_rows, noise_like

from flwr_iot.clients.network import mlp
from flwr_iot.clients.own_loss import OwnLoss
from flwr_iot.clients.trainers import cohort, cohort_program, cohort_step, compiled, native
from flwr_iot.clients.trainers.cohort import CohortTrainer
from flwr_iot.clients.trainers.compiled import CompiledTrainer
from flwr_iot.clients.trainers.fused import FusedTrainer
from flwr_iot.clients.trainers.small_products import with_small_products_as_loops
from flwr_iot.clients.trainers.torch_trainer import TorchTrainer, reproducible
from flwr_iot.clients.trainers.tracing import Traced
from flwr_iot.clients.training import Trained, Training, TrainRequest, dense, shuffled

WIDTHS = [12, 9, 7, 1]
LONG_RUN = 10**6
TRAINERS = {
    "fused": FusedTrainer,
    "torch": lambda widths: TorchTrainer(mlp(widths)),
    "cohort": lambda widths: CohortTrainer(mlp(widths)),
    "traced": lambda widths: CompiledTrainer(mlp(widths), LONG_RUN),
}
SGD = Training("mse", "sgd", 0.05, 2, 8)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """Run a traced step as it is, since compiling one takes many seconds."""
    monkeypatch.setattr(compiled, "native", lambda traced: lambda arguments: traced.graph(*arguments))


def unequal(request, counts=(9, 30, 0, 1, 17, 16)):
    rng = np.random.default_rng(2)
    return [
        replace(request, rows=rng.integers(len(request.y), size=count), seed=seed) for seed, count in enumerate(counts)
    ]


def assert_matches(trainer, reference, requests):
    for request, got, expected in zip(requests, trainer.train(requests), reference.train(requests), strict=True):
        assert_same_training(request, got, expected)


@pytest.mark.parametrize("count", [1, 2, 7, 64, 1000])
def test_the_shuffle_is_a_permutation_and_the_same_on_torch(count):
    seed, epochs = (1 << 63) - 1, np.arange(20)[:, None]
    orders = shuffled(np.arange(count), count, seed, epochs)
    assert (np.sort(orders) == np.arange(count)).all()
    assert (shuffled(*map(torch.tensor, (np.arange(count), count, seed, epochs))).numpy() == orders).all()


@pytest.mark.parametrize("seeds", [np.arange(4000), np.arange(4000) << 32])
def test_the_shuffle_mixes_sorted_rows_evenly(seeds):
    orders = shuffled(np.arange(50), 50, seeds[:, None], 0)
    assert np.bincount(orders[:, 0]).std() == pytest.approx(np.sqrt(4000 / 50), rel=0.3)
    assert (orders[:, :10] < 25).sum(1).var() == pytest.approx(10 / 4 * 40 / 49, rel=0.1)


@pytest.mark.parametrize("make", TRAINERS.values(), ids=TRAINERS)
class TestContract:
    def test_a_step_is_the_clipped_gradient_plus_the_correction(self, make):
        request = make_request([5, 1], "dense", Training("mse", "sgd", 0.1, 1, 64, 3, 0.5), corrected=True)
        request = replace(request, anchor=noise_like(request.weights, np.random.default_rng(0)))
        (weights, bias), x, y = request.weights, request.x[request.rows], request.y[request.rows]
        errors = 2 * (x @ weights.T + bias - y) / len(y)
        gradient = [errors.T @ x + 3 * (weights - request.anchor[0]), errors.sum(0) + 3 * (bias - request.anchor[1])]
        scale = 0.5 / np.sqrt(sum(np.square(part).sum() for part in gradient))
        (got,) = make([5, 1]).train([request])
        assert scale < 1
        for index, part in enumerate(gradient):
            np.testing.assert_allclose(got.mean_gradient[index], scale * part, atol=1e-6)
            moved = request.weights[index] - 0.1 * (scale * part + request.correction[index])
            np.testing.assert_allclose(got.weights[index], moved, atol=1e-6)

    @pytest.mark.parametrize("form", ["dense", "one-hot"])
    @pytest.mark.parametrize(
        ("training", "optimizer"),
        [
            (replace(SGD, momentum=0.9), partial(torch.optim.SGD, momentum=0.9)),
            (replace(SGD, weight_decay=0.3), torch.optim.SGD),
            (replace(SGD, momentum=0.5, weight_decay=0.3, clip_norm=0.2), partial(torch.optim.SGD, momentum=0.5)),
            (Training("mse", "adam", 0.002, weight_decay=0.3), partial(torch.optim.Adam, eps=1e-7)),
            (Training("mse", "rmsprop", 0.002, weight_decay=0.3), partial(torch.optim.RMSprop, alpha=0.9, eps=1e-7)),
        ],
    )
    def test_momentum_and_weight_decay_are_torchs(self, make, training, optimizer, form):
        request = make_request(WIDTHS, form, replace(training, epochs=1, batch_size=2), count=12)
        network = mlp(WIDTHS)
        network.load_state_dict(dict(zip(network.state_dict(), map(torch.tensor, request.weights), strict=True)))
        optimizer = optimizer(network.parameters(), training.lr, weight_decay=training.weight_decay)
        for rows in request.rows[shuffled(np.arange(12), 12, request.seed, 0)].reshape(6, 2):
            optimizer.zero_grad()
            (network(torch.tensor(dense(request.x[rows]))) - torch.tensor(request.y[rows])).square().mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), training.clip_norm or np.inf)
            optimizer.step()
        expected = Trained([each.detach().numpy() for each in network.parameters()])
        assert_same_training(request, make(WIDTHS).train([request])[0], expected)

    @pytest.mark.parametrize("zero", ["epochs", "lr"])
    def test_no_epochs_or_no_rate_change_nothing(self, make, zero):
        request = make_request(WIDTHS, "dense", replace(SGD, **{zero: 0}), corrected=True)
        (got,) = make(WIDTHS).train([request])
        assert_identical(got.weights, request.weights)
        assert np.isfinite(got.mean_gradient[0]).all()

    def test_read_only_arrays_do_and_results_are_their_own(self, make):
        request, trainer = make_request(WIDTHS, "dense", SGD, count=20, corrected=True), make(WIDTHS)
        for array in (*request.weights, *request.correction, request.x, request.y, request.rows):
            array.flags.writeable = False
        (first,) = trainer.train([request])
        kept = [array.copy() for array in first.weights + first.mean_gradient]
        (other,) = trainer.train([replace(request, seed=1)])
        assert_identical(first.weights + first.mean_gradient, kept)
        assert_identical(trainer.train([request])[0].weights, first.weights)
        assert (other.weights[0] != first.weights[0]).any()

    def test_no_rows_change_nothing(self, make):
        request, trainer = replace(make_request(WIDTHS, "dense", SGD, corrected=True), rows=np.arange(0)), make(WIDTHS)
        (got,) = trainer.train([request])
        assert_identical(got.weights + got.mean_gradient, request.weights + [0 * array for array in request.weights])
        assert trainer.predict(request.weights, request.x, request.rows).shape == (0, 1)
        assert trainer.train([]) == []

    @pytest.mark.parametrize("row", [-1, 106])
    def test_a_row_outside_the_table_is_refused(self, make, row):
        request, rows = make_request(WIDTHS, "dense", SGD), np.array([0, row])
        with pytest.raises(IndexError):
            make(WIDTHS).train([replace(request, rows=rows)])
        with pytest.raises(IndexError):
            make(WIDTHS).predict(request.weights, request.x, rows)


@pytest.mark.parametrize(
    ("form", "outputs", "training", "more"),
    [
        ("dense", 1, Training("binary", "rmsprop", 0.001, 2, 8), {}),
        ("one-hot", 4, Training("multiclass", "adam", 0.001, 2, 8, clip_norm=0.3), {"corrected": True}),
        ("ragged", 3, Training("mse", "sgd", 0.05, 2, 8, 0.5, 0.3), {"frozen": frozenset({0, 3}), "corrected": True}),
        ("history", 1, Training("mae", "sgd", 0.05, 2, 7), {}),
        ("one-hot", 1, replace(SGD, weight_decay=0.3), {"frozen": frozenset({2}), "corrected": True}),
        ("one-hot", 1, replace(SGD, momentum=0.8), {"corrected": True}),
        ("dense", 1, SGD, {"frozen": frozenset(range(6))}),
    ],
)
@pytest.mark.parametrize("reference", ["fused", "torch"])
def test_a_cohort_of_unequal_clients_matches_the_other_trainers(reference, form, outputs, training, more):
    widths = [*WIDTHS[:-1], outputs]
    requests = unequal(make_request(widths, form, training, **more))
    assert_matches(CohortTrainer(mlp(widths)), TRAINERS[reference](widths), requests)


def test_requests_of_one_call_may_differ_in_everything():
    rng, trainer = np.random.default_rng(0), CohortTrainer(mlp(WIDTHS))
    base = make_request(WIDTHS, "quantiles", replace(SGD, proximal_mu=0.5), count=20)
    requests = [
        base,
        replace(base, weights=noise_like(base.weights, rng, 0.3), anchor=base.weights),
        replace(base, training=replace(base.training, lr=0.01, epochs=3, proximal_mu=2)),
        replace(base, training=Training("mae", "adam", 0.001, 1, 5)),
        replace(base, correction=noise_like(base.weights, rng)),
    ]
    assert_matches(trainer, FusedTrainer(WIDTHS), requests)
    for forms in (FORMS, ["dense"], ["ragged"]):
        assert_matches(trainer, FusedTrainer(WIDTHS), [replace(base, x=make_rows(form, 40, 12, rng)) for form in forms])


def test_finished_clients_leave_the_cohort(monkeypatch):
    sizes = []

    def counted(network, plan, state):
        sizes.append(len(state["clients"]["step"]))
        cohort_step.take_step(network, plan, state)

    monkeypatch.setattr(cohort_program, "take_step", counted)
    monkeypatch.setattr(cohort_program, "ROWS_DRAWN_AT_ONCE", 1000)
    requests = unequal(make_request(WIDTHS, "dense", SGD), [5] * 30 + [70, 40] + [9] * 3)
    assert_matches(CohortTrainer(mlp(WIDTHS)), FusedTrainer(WIDTHS), requests)
    assert sizes == [40] * 2 + [10] * 16


class Windows:
    """A lazy table, which notes how many rows it is asked for."""

    def __init__(self, array):
        self.shape, self._array, self.asked = array.shape, array, []

    def __getitem__(self, rows):
        self.asked.append(len(rows))
        return self._array[rows]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(2, 2)
        self.second.weight, self.gain = self.first.weight, nn.Parameter(torch.tensor(0.5))

    def forward(self, windows):
        return self.gain * self.second(self.first(windows.flatten(1)).tanh()).mean(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 1)

    def forward(self, windows):
        return self.head(self.lstm(windows)[0][:, -1])


class Counting(nn.Linear):
    calls = 0

    def forward(self, windows):
        self.calls += 1
        return super().forward(windows.flatten(1))


class Centred(nn.Linear):
    def forward(self, windows):
        return super().forward((windows - windows.mean(0)).flatten(1))


def normalised(**options):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(12, 6, bias=False), nn.BatchNorm1d(6, **options), nn.Tanh(), nn.Linear(6, 1)
    )


def convolutional():
    return nn.Sequential(nn.Conv1d(3, 5, 2, bias=False), nn.BatchNorm1d(5), nn.ReLU(), nn.Flatten(), nn.Linear(15, 1))


def window_requests(build, **more):
    with reproducible(0):
        module, rng = build(), np.random.default_rng(0)
    x, y = Windows(rng.normal(size=(200, 3, 4)).astype(np.float32)), rng.normal(size=200).astype(np.float32)
    start = TorchTrainer(module).weights()
    return module, unequal(TrainRequest(start, x, y, None, SGD, 0, noise_like(start, rng), **more))


@pytest.mark.parametrize(
    ("build", "frozen", "takes_turns"),
    [
        (normalised, {}, False),
        (normalised, {1, 3, 4, 5}, False),
        (partial(normalised, momentum=None, affine=False), {}, False),
        (partial(normalised, track_running_stats=False), {}, False),
        (convolutional, {}, False),
        (Tied, {}, False),
        (Recurrent, {}, False),
        (partial(Centred, 12, 1), {}, True),
        (partial(Counting, 12, 1), {}, True),
    ],
)
def test_a_users_module_trains_on_lazy_windows_as_in_the_torch_trainer(build, frozen, takes_turns, caplog):
    module, requests = window_requests(build, frozen=frozenset(frozen))
    trainer, reference, x = CohortTrainer(module), TorchTrainer(build()), requests[0].x
    assert_matches(trainer, reference, requests)
    stack, rows = trainer.train_stack(requests), np.arange(20)
    np.testing.assert_allclose(stack.outputs(x, rows)[1], reference.predict(stack.weights(1), x, rows), atol=1e-5)
    assert caplog.text.count("take turns") == takes_turns
    assert max(x.asked) <= 30
    assert_matches(CompiledTrainer(module, LONG_RUN), reference, requests)
    assert caplog.text.count("cannot be compiled") == takes_turns


def test_dropout_differs_between_clients_and_repeats_between_calls():
    module, requests = window_requests(lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(12, 1)))
    trainer = CohortTrainer(module)
    first, second = trainer.train([requests[1]] * 2)
    assert (first.weights[0] != second.weights[0]).any()
    assert_identical(trainer.train([requests[1]] * 2)[1].weights, second.weights)


@pytest.mark.parametrize("most_floats", [250, 2500])
def test_a_cohort_too_large_for_memory_trains_in_parts(most_floats, monkeypatch):
    monkeypatch.setattr(cohort, "MOST_FLOATS", most_floats)
    module, requests = window_requests(normalised)
    trainer, reference, x = CohortTrainer(module), TorchTrainer(normalised()), requests[0].x
    assert trainer.at_once < len(requests)
    assert_matches(trainer, reference, requests)
    stack = trainer.train_stack(requests)
    np.testing.assert_allclose(stack.outputs(x)[4], reference.predict(stack.weights(4), x), atol=1e-5)


def test_a_shared_table_is_sent_once():
    trainer, requests = CohortTrainer(mlp(WIDTHS)), unequal(make_request(WIDTHS, "dense", SGD))
    before = trainer.train(requests)[1]
    requests[0].x[:] = 0
    assert_identical(trainer.train(requests)[1].weights, before.weights)


def test_a_stack_measures_sums_and_scores_its_models():
    trainer, requests = CohortTrainer(mlp(WIDTHS)), unequal(make_request(WIDTHS, "history", SGD))
    requests[4] = replace(requests[4], training=replace(SGD, lr=1e30))
    stack, models = trainer.train_stack(requests), [result.weights for result in trainer.train(requests)]
    start, *ends = (np.concatenate(model, axis=None, dtype=np.float64) for model in (requests[0].weights, *models))
    changes, factors = np.array(ends) - start, np.array([0.5, 2, 1, -1, 0, 3])
    assert np.isnan(changes[4]).any()
    np.testing.assert_allclose(stack.lengths(), np.linalg.norm(changes, axis=1))
    np.testing.assert_allclose(stack.weighted_sum(factors), factors @ np.nan_to_num(changes, posinf=0, neginf=0))
    assert not stack.weighted_sum(0 * factors).any()
    assert_identical(stack.weights(1), models[1])
    for x in (requests[0].x, requests[0].x.toarray()):
        expected = [trainer.predict(model, x, requests[1].rows) for model in models]
        np.testing.assert_allclose(stack.outputs(x, requests[1].rows), expected, atol=1e-5)
    with pytest.raises(ValueError, match="share their starting weights"):
        trainer.train_stack([requests[0], replace(requests[1], weights=models[1])])


def test_the_step_compiles_whole_as_it_must_for_a_gpu(monkeypatch):
    monkeypatch.setattr(cohort_program, "replayable", partial(cohort_program.compile_step, backend="aot_eager"))
    module, requests = window_requests(normalised)
    requests = [replace(request, training=Training("mse", "adam", 0.001, 2, 8, 0.5, 0.3)) for request in requests[1::4]]
    assert_matches(CohortTrainer(module), TorchTrainer(normalised()), requests)


def test_sampled_cohorts_share_a_program(monkeypatch):
    built = []
    monkeypatch.setattr(cohort, "Program", lambda *given: built.append(given) or cohort_program.Program(*given))
    trainer, requests = CohortTrainer(mlp(WIDTHS)), unequal(make_request(WIDTHS, "dense", SGD), [9] * 33)
    for count in (33, 1, 12, 5, 30):
        assert_matches(trainer, FusedTrainer(WIDTHS), requests[:count])
    assert len(built) == 1


@pytest.mark.parametrize("switch", ["", ".cuda.matmul", ".cudnn", ".cudnn.conv", None])
def test_a_users_tf32_is_off_within_and_back_afterwards(switch):
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    with reproducible(0):  # which undoes what this test sets
        if switch is None:
            torch.set_float32_matmul_precision("high")
        else:
            attrgetter(f"backends{switch}")(torch).fp32_precision = "tf32"
        before = precisions()
        with reproducible(0):
            assert "tf32" not in precisions()
            assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
        assert "tf32" in before == precisions()


def distilled(batch):
    teacher = batch.models["teacher"]
    apart = (batch.embeddings - teacher.embeddings).square().mean(1) + (batch.outputs - teacher.outputs)[:, 0].abs()
    return batch.loss + batch.given["weight"] * apart + 0.1 * batch.weights["4.weight"].square().sum()


def coupled(batch):
    return distilled(batch).mean() + batch.embeddings.mean(0).square().sum()


def by_first_label(batch):
    """Python reads the batch, which a trace cannot see."""
    return distilled(batch) * (1 + len(batch.labels[:3].unique()))


@pytest.mark.parametrize("function", [distilled, coupled, by_first_label, None])
def test_an_own_loss_trains_alike_in_every_trainer(function, caplog):
    def holding(factor):
        return lambda batch: factor * distilled(batch)

    (module, plain), requests = window_requests(normalised), []
    for place, request in enumerate(plain):
        teacher = [array * array.dtype.type(1 + place / 5) for array in request.weights]
        own = OwnLoss(function or holding(place / 3), {"teacher": teacher}, {"weight": np.array(place / 9, np.float32)})
        requests.append(replace(request, own_loss=own))
    reference = TorchTrainer(normalised())
    assert_matches(CohortTrainer(module), reference, requests)
    assert_matches(CompiledTrainer(module, LONG_RUN), reference, requests)
    assert len(caplog.records) == (0 if function is distilled else 2)
    assert not np.allclose(*(reference.train([each[1]])[0].weights[0] for each in (plain, requests)))


def test_a_loss_of_the_wrong_shape_is_refused():
    request = make_request(WIDTHS, "dense", SGD, own_loss=OwnLoss(lambda batch: batch.loss + batch.outputs))
    with pytest.raises(ValueError, match=r"each of 8 rows, not the shape \(8, 8\)"):
        TRAINERS["traced"](WIDTHS).train([request])


class Mixed(Recurrent):
    def __init__(self):
        super().__init__()
        self.across, self.dropout = nn.Conv1d(4, 4, 2), nn.Dropout(0.3)

    def forward(self, windows):
        return super().forward(self.dropout(self.across(windows.transpose(1, 2)).transpose(1, 2)))


def test_on_a_cpu_neither_the_other_clients_nor_the_table_change_a_bit(monkeypatch):
    module, requests = window_requests(Mixed)
    among_others, request = CompiledTrainer(module, LONG_RUN).train(requests)[4], requests[4]
    monkeypatch.setattr(compiled, "_MOST_STEPS_STAGED", 2)
    packed = replace(request, x=request.x[request.rows], y=request.y[request.rows], rows=np.arange(len(request.rows)))
    assert_identical(CompiledTrainer(module, LONG_RUN).train([packed])[0].weights, among_others.weights)


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_a_step_is_compiled_once_and_without_a_compiler_runs_eagerly(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(compiled, "native", native.native)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    module, requests = window_requests(lambda: nn.Sequential(nn.Dropout(0.3), nn.Flatten(), nn.Linear(12, 1)))
    reference, requests = TorchTrainer(module), [requests[5]] * 2  # its batches are whole, so dropout draws alike
    assert_matches(CompiledTrainer(module, LONG_RUN), reference, requests)
    assert len(list(native.cache_folder().glob("*/*.so"))) == 1
    (source,) = native.cache_folder().glob("*/*.wrapper.cpp")  # a second would mean that the stack could not be used
    assert "alignas(64)" in source.read_text()

    def no_compiler():
        raise InvalidCxxCompiler

    monkeypatch.setattr("torch._inductor.cpp_builder.get_cpp_compiler", no_compiler)
    assert_matches(CompiledTrainer(module, LONG_RUN), reference, [replace(requests[1], frozen=frozenset({0}))])
    assert "cannot be compiled" not in caplog.text
    assert_matches(CompiledTrainer(module, LONG_RUN), reference, [replace(requests[1], correction=None)])
    assert "No working C++ compiler" in caplog.text


@pytest.mark.parametrize(("steps", "compiles"), [(19_999, False), (20_000, False), (LONG_RUN, True)])
def test_a_run_too_short_for_the_size_of_its_step_stays_eager(steps, compiles, monkeypatch):
    asked, (module, requests) = [], window_requests(Tied)
    monkeypatch.setattr(compiled._Program, "compile", lambda program: asked.append(program))
    monkeypatch.setattr(compiled, "_STEPS_TO_REPAY_AN_OPERATION", 1000)
    CompiledTrainer(module, steps).train([replace(requests[0], rows=np.arange(0))])
    assert bool(asked) == compiles


@pytest.mark.parametrize(
    "shape", [(16, 32, 128), (128, 272, 6), (30, 131, 20), (16, 32, 1), (1, 5, 7), (200, 200, 200)]
)
def test_products_as_loops_are_the_products(shape):
    def step(state):
        (left, right, bias, result) = state["all"].values()
        summed = left @ right + left.square() @ right.abs() + left.abs() @ right
        right.mul_(2)
        result.copy_(torch.addmm(bias, left, right) + summed)

    torch.manual_seed(0)
    rows, depth, columns = shape
    sizes = [(rows, depth), (depth, columns), (columns,), (rows, columns)]
    traced = Traced(step, {"all": dict(enumerate(torch.randn(size).double() for size in sizes))})
    rewritten = with_small_products_as_loops(traced.graph, traced.examples)
    expected = [each.clone() for each in traced.examples]
    step({"all": dict(enumerate(expected))})
    rewritten(*traced.examples)
    torch.testing.assert_close(traced.examples, expected)
    assert rewritten.code.count("aten.mm") == (2 if rows == 200 else 0)
