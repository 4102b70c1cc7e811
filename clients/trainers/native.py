"""Compiles a traced step to a shared library with torch's AOTInductor, and keeps it for later runs."""

import hashlib
import importlib
import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from filelock import FileLock
from llvmlite.binding import get_host_cpu_features
from torch.fx import GraphModule

from .tracing import Traced

_log = logging.getLogger(__name__)

Step: TypeAlias = Callable[[list[torch.Tensor]], Any]

_LIBRARY = "step.so"
_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "fallback_random": True,  # so that the step draws what eager torch would
    "aot_inductor.precompile_headers": False,  # they take longer to make than they save
    "cpp.threads": 1,
    "cpp.vec_isa_ok": True,
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
}
_MOST_NUMBERS_ON_THE_STACK = 1 << 19
"""Off the stack, each of a step's hundreds of buffers is a tensor to make and free. Torch's own limit is a fifth."""


def native(traced: Traced) -> Step:
    """Return the step as a function of `traced.arguments`. This changes its graph, and may run it once."""
    masks = _without_dropout_draws(traced.graph)
    drawn = [mask for mask, _ in masks]
    run = _cached(traced.graph, traced.examples + drawn)

    def draw_and_run(arguments: list[torch.Tensor]) -> None:
        for mask, chance in masks:
            mask.bernoulli_(chance)
        run(arguments + drawn)

    return draw_and_run if masks else run


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flwr-iot", "steps")


def _without_dropout_draws(step: GraphModule) -> list[tuple[torch.Tensor, float]]:
    """Make dropout's masks further arguments, and return each with its chance of a 1.

    A step that calls back into torch for anything keeps no buffer on the stack.
    """
    graph, masks = step.graph, list[tuple[torch.Tensor, Any]]()
    draws = [node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
    if any(draw.target is not torch.ops.aten.bernoulli.p for draw in draws):
        return []  # drawing the masks first would change the order of the draws
    for draw in draws:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            draw.replace_all_uses_with(graph.placeholder(f"mask_{len(masks)}"))
        like = draw.meta["val"]
        masks.append((torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).zero_(), draw.args[1]))
        graph.erase_node(draw)
    graph.eliminate_dead_code()
    step.recompile()
    return masks


def _cached(step: GraphModule, examples: list[torch.Tensor]) -> Step:
    """Load the step from the cache, or compile it while other processes wait."""
    name = _fingerprint(step, examples)
    try:
        folder = cache_folder() / name
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock")).acquire()
    except (OSError, RuntimeError):  # there is no home folder, or it cannot be written
        with tempfile.TemporaryDirectory() as scratch:
            return _compiled(step, examples, Path(scratch, name))
    with lock:
        with suppress(RuntimeError):  # it is missing or damaged
            return _loaded(folder)
        return _compiled(step, examples, folder)


def _compiled(step: GraphModule, examples: list[torch.Tensor], folder: Path) -> Step:
    from torch._inductor import aot_compile
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InductorError

    from .small_products import with_small_products_as_loops

    def build(on_the_stack: bool) -> None:
        options = {"aot_inductor.output_path": str(library), "aot_inductor.allow_stack_allocation": on_the_stack}
        with warnings.catch_warnings(action="ignore"):  # they concern torch's own code
            aot_compile(with_small_products_as_loops(step, examples), tuple(examples), options=_OPTIONS | options)

    get_cpp_compiler()  # raises if there is none
    _log.warning("Compiling the training step. Later runs of this network will reuse it.")
    library = folder.with_suffix(".unfinished") / _LIBRARY
    for stale in (folder, library.parent):
        shutil.rmtree(stale, ignore_errors=True)
    library.parent.mkdir()
    try:
        with _roomy_and_aligned_stack():
            build(on_the_stack=True)
    except InductorError:  # the code for some operations cannot take a buffer from there
        build(on_the_stack=False)
    library.parent.rename(folder)
    return _loaded(folder)


@contextmanager
def _roomy_and_aligned_stack() -> Iterator[None]:
    """Torch does not align its buffers on the stack, so each vector there would lie across two cache lines."""
    module: Any = importlib.import_module("torch._inductor.codegen.cpp_wrapper_cpu_array_ref")
    writer = module.CppWrapperCpuArrayRef
    room, allocate = module.MAX_STACK_ALLOCATION_SIZE, writer.make_allocation

    def allocate_aligned(self: Any, name: str, *arguments: Any, **options: Any) -> Any:
        code = allocate(self, name, *arguments, **options)
        lines = self.wrapper_call._lines
        if lines and f" {name}_storage[" in str(lines[-1]):
            lines[-1] = f"alignas(64) {lines[-1]}"
        return code

    module.MAX_STACK_ALLOCATION_SIZE, writer.make_allocation = _MOST_NUMBERS_ON_THE_STACK, allocate_aligned
    try:
        yield
    finally:
        module.MAX_STACK_ALLOCATION_SIZE, writer.make_allocation = room, allocate


def _loaded(folder: Path) -> Step:
    runner: Any = torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / _LIBRARY), 1)
    run: Step = runner.run
    return run


def _fingerprint(step: GraphModule, examples: list[torch.Tensor]) -> str:
    """Hash all that the library depends on. A cluster's machines may share a home folder, but not a processor."""
    constants = [getattr(step, node.target) for node in step.graph.find_nodes(op="get_attr")]
    forms = [(each.shape, each.stride(), each.dtype) for each in (*examples, *constants)]
    machine = (torch.__version__, torch.backends.cpu.get_cpu_capability(), get_host_cpu_features().flatten())
    compiler = [Path(__file__).with_name(name).read_bytes() for name in ("native.py", "small_products.py")]
    described = (step.code, forms, [each.tolist() for each in constants], compiler, machine)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]
