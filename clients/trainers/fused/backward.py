"""The backward pass of a ReLU network. It overwrites the gradient, and lists the spans of weights that have one."""

from .batches import Gathered, StoredRows
from .compiling import inner
from .layout import Layer, Memory, layer_at, list_span
from .products import NO_FLOOR, FirstTerm, Matrix, csr_product, nonzero_share, product, worth_skipping
from .simd import LANES, Sizes, absolute, at, gate, keep_loops_rolled, load, store, sum_lanes, vector

_USUAL_SHARE_OF_EXCEPTIONS = 0.25
_ROUNDING = 2.0**-21


@inner
def backward(memory: Memory, table: StoredRows, batch: Gathered, moves: Sizes, exact_zeros: bool, step: int) -> int:
    """Go back as far as the first array that `moves` marks, and return the number of spans.

    RMSprop and Adam need `exact_zeros`, since they would blow a rounding error up to a whole step.
    """
    size, spans, top, lowest = batch.size, 0, memory.depth - 1, memory.depth
    for index in range(top, -1, -1):
        layer = layer_at(memory.layers, index)
        if moves[2 * index] and (index or not table.sparse):
            length = layer.fan_out * layer.input_stride if index else layer.fan_in * layer.stride
            spans += list_span(memory.spans, spans, layer.matrix, length, layer.matrix, 1)
        if moves[2 * index + 1]:
            spans += list_span(memory.spans, spans, layer.bias, layer.stride, layer.bias, 1)
        if moves[2 * index] or moves[2 * index + 1]:
            lowest = index

    last = layer_at(memory.layers, top)
    single = last.fan_out == 1 and top > 0
    _finish_delta(memory, last, size, False)
    for index in range(top - single, min(lowest, top - single) - 1, -1):
        layer, nonzero, by_exception = layer_at(memory.layers, index), 1.0, False
        if single and index == top - 1:
            by_exception = index > 0 and worth_skipping(_USUAL_SHARE_OF_EXCEPTIONS, layer.fan_in, layer.fan_out)
            nonzero = _through_single_output(memory, layer, last, size, by_exception)
        else:
            if index < top:
                _finish_delta(memory, layer, size, True)
            if index:
                nonzero = nonzero_share(Matrix(layer.delta, layer.stride, 1), size, layer.fan_out, memory.scratch)
        if index > lowest:
            _pass_back(memory, layer_at(memory.layers, index - 1), layer, last, size, nonzero, by_exception)
        if moves[2 * index] and index:
            _matrix_gradient(memory, layer, last, size, nonzero, by_exception)
            if by_exception and exact_zeros:
                _zero_what_cancelled(memory, layer)
        elif moves[2 * index]:
            spans = _first_gradient(memory, table, batch, layer, spans, step)
    return spans


@inner
def _finish_delta(memory: Memory, layer: Layer, size: int, through_relu: bool) -> None:
    """Pass the layer's delta back through its ReLU, and sum it into the bias's gradient."""
    keep_loops_rolled()
    for column in range(0, layer.fan_out, LANES):
        total = other = vector(0)
        for row in range(size):
            cell = row * layer.stride + column
            delta = load(layer.delta, cell)
            if through_relu:
                delta *= gate(1, load(layer.output, cell))  # `gate(delta, ...)` would become a slow masked store
                store(layer.delta, cell, delta)
            total, other = other, total + delta  # two sums take turns, so that neither waits for its last term
        store(memory.gradient, layer.bias + column, total + other)


@inner
def _through_single_output(memory: Memory, layer: Layer, last: Layer, size: int, by_exception: bool) -> float:
    """Write the gradients of a single output's weights and of the bias before it, and the delta of `layer` there.

    That delta is the output's delta times the output's weights, wherever a unit is active. Most units are active in
    most of a batch's rows, or in few. `by_exception`, the delta is split into that usual pattern, which is the output's
    delta times `memory.usual`, and the exceptions, which are far sparser than the whole and are all that is written.

    Returns the share of nonzeros in what was written.
    """
    keep_loops_rolled()
    nonzeros = vector(0)
    for column in range(0, layer.fan_out, LANES):
        active = passed = gradient = other = vector(0)
        for row in range(size):
            output, delta = load(layer.output, row * layer.stride + column), vector(last.delta[row * last.stride])
            active += gate(1, output)
            passed += gate(delta, output)
            gradient, other = other, gradient + delta * output
        weights, mostly = load(memory.weights, last.matrix + column), gate(int(by_exception), active - size / 2)
        store(memory.gradient, last.matrix + column, gradient + other)
        store(memory.gradient, layer.bias + column, passed * weights)
        store(memory.usual, column, mostly * weights)
        nonzeros += active + mostly * (size - 2 * active)
        for row in range(size):
            cell, delta = row * layer.stride + column, vector(last.delta[row * last.stride])
            store(layer.delta, cell, (gate(1, load(layer.output, cell)) - mostly) * weights * delta)
    share: float = sum_lanes(nonzeros) / (size * layer.fan_out)
    return share


@inner
def _pass_back(
    memory: Memory, below: Layer, layer: Layer, last: Layer, size: int, nonzero: float, by_exception: bool
) -> None:
    """Write the delta of the layer below, before its ReLU."""
    start, stride = FirstTerm(memory.zeros, 0, memory.zeros, 0), layer.input_stride
    weights = Matrix(at(memory.weights, layer.matrix), stride, 1)
    if by_exception:
        usual, sums = Matrix(memory.usual, layer.stride, 1), Matrix(memory.sums, stride, 1)
        product(usual, weights, sums, start, (1, layer.fan_in, layer.fan_out), NO_FLOOR, 0.0, memory.scratch)
        start = FirstTerm(memory.sums, 0, last.delta, last.stride)
    delta, into = Matrix(layer.delta, layer.stride, 1), Matrix(below.delta, stride, 1)
    product(delta, weights, into, start, (size, layer.fan_in, layer.fan_out), NO_FLOOR, nonzero, memory.scratch)


@inner
def _matrix_gradient(memory: Memory, layer: Layer, last: Layer, size: int, nonzero: float, by_exception: bool) -> None:
    keep_loops_rolled()
    start, stride = FirstTerm(memory.zeros, 0, memory.zeros, 0), layer.input_stride
    inputs, by_unit = Matrix(layer.input, stride, 1), Matrix(layer.delta, 1, layer.stride)
    if by_exception:
        for column in range(0, layer.fan_in, LANES):
            total = magnitude = vector(0)
            for row in range(size):
                term = last.delta[row * last.stride] * load(layer.input, row * stride + column)
                total, magnitude = total + term, magnitude + absolute(term)
            store(memory.sums, column, total)
            store(memory.sums, stride + column, magnitude)
        start = FirstTerm(memory.sums, 0, memory.usual, 1)
    into = Matrix(at(memory.gradient, layer.matrix), stride, 1)
    product(by_unit, inputs, into, start, (layer.fan_out, layer.fan_in, size), NO_FLOOR, nonzero, memory.scratch)


@inner
def _zero_what_cancelled(memory: Memory, layer: Layer) -> None:
    """Where the exceptions take away the whole of the usual gradient, a rounding error is left in place of zero."""
    keep_loops_rolled()
    magnitudes = at(memory.sums, layer.input_stride)
    for unit in range(layer.fan_out):
        cells = at(memory.gradient, layer.matrix + unit * layer.input_stride)
        error = _ROUNDING * abs(memory.usual[unit])
        for column in range(0, layer.fan_in if error else 0, LANES):
            gradient = load(cells, column)
            store(cells, column, gradient * gate(1, absolute(gradient) - error * load(magnitudes, column)))


@inner
def _first_gradient(memory: Memory, table: StoredRows, batch: Gathered, layer: Layer, spans: int, step: int) -> int:
    """For a sparse table, only inputs that the batch stores get a gradient and a span. Return the count of spans."""
    stride, first_dense = layer.stride, layer.fan_in - batch.dense_columns
    delta, zeros = Matrix(layer.delta, stride, 1), FirstTerm(memory.zeros, 0, memory.zeros, 0)
    if table.sparse:
        _fill_buckets(memory, table, batch, layer)
        rows, values, counts, firsts, ends = memory.buckets
        used = 0
        for place in range(first_dense):  # an unused input is listed and then overwritten, which needs no branch
            count, first, moved = counts[place], place * memory.batch_stride + 1, memory.last_moved[place]
            firsts[used], ends[used], counts[place] = first, first + count, 0
            list_span(memory.spans, spans + used, place * stride, stride, used * stride, step - moved)
            memory.last_moved[place] = max(moved, step * (count > 0))
            used += count > 0
        into = Matrix(memory.gradient, stride, 1)
        csr_product(values, (rows, firsts, ends), delta, into, zeros, (used, layer.fan_out), NO_FLOOR)
        spans += used
        for place in range(first_dense, layer.fan_in):
            waited, memory.last_moved[place] = step - memory.last_moved[place], step
            spans += list_span(memory.spans, spans, place * stride, stride, place * stride, waited)
    by_input, into = (
        Matrix(layer.input, 1, layer.input_stride),
        Matrix(at(memory.gradient, first_dense * stride), stride, 1),
    )
    product(
        by_input, delta, into, zeros, (batch.dense_columns, layer.fan_out, batch.size), NO_FLOOR, 1.0, memory.scratch
    )
    return spans


@inner
def _fill_buckets(memory: Memory, table: StoredRows, batch: Gathered, layer: Layer) -> None:
    """Sort the batch's sparse entries by input. A row may store an input twice, and then the two add up."""
    keep_loops_rolled()
    first_dense, buckets = layer.fan_in - batch.dense_columns, memory.buckets
    for row in range(batch.size):
        for entry in range(memory.firsts[row], memory.ends[row]):
            place, value = table.places[entry], table.values[entry]
            count = buckets.counts[place]
            latest = place * memory.batch_stride + count
            if place >= first_dense:
                layer.input[row * layer.input_stride + place - first_dense] += value
            elif (buckets.rows[latest] ^ row) | (count == 0):  # one test that nearly always holds, not two that vary
                buckets.rows[latest + 1], buckets.values[latest + 1], buckets.counts[place] = row, value, count + 1
            else:
                buckets.values[latest] += value
