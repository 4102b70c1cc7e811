"""The rule of `tasks.alarms.debounced`, in ONNX and in C.

All three count the rows above the threshold among a row and the `of_last - 1` before it. Those earlier flags are the
whole state, oldest first, and are zero in a fresh stream.
"""

from typing import TYPE_CHECKING

from ..models.c_source import CForm
from ..tasks.alarms import Debounce

if TYPE_CHECKING:
    from ..models.onnx_nodes import Graph, State


def onnx_debounced(graph: "Graph", state: "State", above: str, rule: Debounce) -> str:
    at_least, of_last = rule
    if of_last == 1:
        return above
    flags = graph("Concat", [0.0], state.take([of_last - 1]), graph.cast(above), axis=0)
    state.keep(graph.cut(flags, 1 - of_last))
    sums = graph("CumSum", flags, 0)
    counts = graph("Sub", graph.cut(sums, of_last), graph.cut(sums, 0, -of_last))
    return graph("GreaterOrEqual", counts, float(at_least))


def c_debounced(rule: Debounce) -> CForm:
    """Define `model_judged`, which takes a row's score and returns it."""
    return CForm().followed_by(_C_JUDGED, earlier=rule[1] - 1)


_C_JUDGED = """
static inline float model_judged(model_state *state, float score) {
    const unsigned char above = score > MODEL_THRESHOLD;
    int count = above;
{% if earlier %}
    for (int i = 0; i < {{ earlier }}; i++) {
        count += state->above[i];
        state->above[i] = i + 1 < {{ earlier }} ? state->above[i + 1] : above;
    }
{% endif %}
    state->predicted = count >= MODEL_ALARM_ROWS;
    return score;
}
"""
