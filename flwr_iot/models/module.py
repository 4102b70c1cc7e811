"""The family of a user's own torch module."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import plugins
from ..clients.trainers.choice import trainer_for
from ..clients.training import Trainer
from ..errors import SettingsError, require
from ..strategies.updates import Weights
from .c_source import CForm
from .family import Trainable

if TYPE_CHECKING:
    from .onnx_nodes import Graph


@dataclass(frozen=True)
class Module(Trainable):
    name = "module"

    factory: str
    """A `pkg.module:name` that takes the numbers of inputs and outputs, and returns the module."""
    window: int = 0
    """How many earlier rows come with each row."""

    def build(self) -> Any:
        return plugins.load(self.factory)(self.widths[0], self.widths[-1])

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        from ..clients.trainers.torch_trainer import reproducible

        with reproducible(int(rng.integers(1 << 63))):
            return {key: tensor.cpu().numpy().copy() for key, tensor in self.build().state_dict().items()}

    def trainer(self, name: str = "auto", device: str = "cpu", expected_steps: int = 0) -> Trainer:
        return trainer_for(plugins.load(self.factory), self.widths, name, device, expected_steps)

    def c_members(self, models: Sequence[Weights]) -> CForm:
        raise SettingsError(
            f"A C header holds only the built-in network, and this run has --model {self.factory}. "
            "Export it as .onnx, or train without --model."
        )

    def onnx_form(self, graph: "Graph", weights: Weights, x: str, numbers: dict[int, str]) -> str:
        row_shape = (self.window + 1, self.widths[0]) if self.window else (self.widths[0],)
        # One more row, since ONNX Runtime's recurrent layers end the process on an empty batch.
        padded = graph("Concat", x, np.zeros((1, *row_shape), np.float32), axis=0)
        outputs = graph.single(graph.embed(self._exported(weights, row_shape, graph.opset), padded))
        return graph.cut(graph("Reshape", outputs, [-1, self.widths[-1]]), 0, -1)

    def _exported(self, weights: Weights, row_shape: tuple[int, ...], opset: int) -> bytes:
        import onnx
        import torch

        noise = torch.Generator().manual_seed(0)
        files: list[Any] = [io.BytesIO(), io.BytesIO()]
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                module = self.build().eval()
                module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, weights.values()), strict=True)))
                for file, rows in zip(files, (2, 7), strict=True):
                    torch.onnx.export(
                        module, (torch.randn(rows, *row_shape, generator=noise),), file, input_names=["x"],
                        dynamic_axes={"x": [0]}, opset_version=opset, dynamo=False,
                    )  # fmt: skip
        except SettingsError:
            raise
        except Exception as error:  # the user's code
            reason = str(error).strip().partition("\n")[0]
            raise SettingsError(f"torch cannot export {self.factory}: {type(error).__name__}: {reason}") from None
        first, second = (onnx.load_from_string(file.getvalue()).graph for file in files)
        require(
            (first.node, first.initializer) == (second.node, second.initializer),
            f"torch cannot export {self.factory}: the module takes another path when its input changes. "
            "Use x.shape[0] for len(x), and torch.where for an `if` on a tensor.",
        )
        return bytes(files[0].getvalue())
