"""Oversampling from a small generative adversarial network, trained once on each smaller class of a client."""

import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.neighbors import KDTree
from torch.nn.functional import softplus

from ..network import mlp
from ..trainers.torch_trainer import reproducible
from .generative import GenerativeOverSampler, Points, neighbourhood_radii
from .outcomes import ModeCollapseError

LEAST_COVERAGE = 0.5
_NOISE, _WIDTH, _BATCH, _STEPS = 8, 64, 64, 400


def coverage(real: Points, generated: Points) -> float:
    """Return the share of distinct real points that have a generated one as near as their fifth real neighbour."""
    real = np.unique(real, axis=0)
    return float(np.mean(KDTree(generated).query(real)[0][:, 0] <= neighbourhood_radii(real)))


def _train_generator(real: Points, seed: int) -> torch.nn.Module:
    points = torch.tensor(real, dtype=torch.float32)
    with reproducible(seed):
        generator, critic = mlp([_NOISE, _WIDTH, _WIDTH, real.shape[1]]), mlp([real.shape[1], _WIDTH, _WIDTH, 1])
        improve_generator, improve_critic = (
            torch.optim.Adam(network.parameters(), lr, betas=(0.5, 0.9), fused=True)
            for network, lr in ((generator, 0.001), (critic, 0.003))
        )
        for step in range(_STEPS):
            # Blurring both sides, less as training goes on, keeps the critic from winning outright on few rows.
            blur = 0.3 * (1 - step / _STEPS)
            fake = generator(torch.randn(_BATCH, _NOISE))
            fake = fake + blur * torch.randn_like(fake)
            true = points[torch.randint(len(points), (_BATCH,))] + blur * torch.randn_like(fake)
            improve_critic.zero_grad()
            (softplus(-critic(true)) + softplus(critic(fake.detach()))).mean().backward()
            improve_critic.step()
            improve_generator.zero_grad()
            softplus(-critic(fake)).mean().backward()
            improve_generator.step()
    return generator


def _sample(generator: torch.nn.Module, count: int, rng: np.random.RandomState) -> Points:
    with reproducible(0), torch.no_grad():
        points: Points = generator(torch.tensor(rng.standard_normal((count, _NOISE))).float()).double().numpy()
    return points


class GanOverSampler(GenerativeOverSampler):
    """Raises `ModeCollapseError` if a generator's coverage of its class is below `LEAST_COVERAGE`."""

    def _generate(self, real: Points, count: int, rng: np.random.RandomState) -> tuple[Points, NDArray[Any]]:
        # Seeded by the rows, not the round, so that a restarted worker trains the same generator again.
        seed = zlib.crc32(real.tobytes())
        trained = self.generators_ = getattr(self, "generators_", {})
        if seed not in trained:
            generator = _train_generator(real, seed)
            trained[seed] = generator, coverage(real, _sample(generator, len(real), np.random.RandomState(seed)))
        generator, covered = trained[seed]
        if covered < LEAST_COVERAGE:
            raise ModeCollapseError(f"The generator covers {covered:.0%} of the class.")
        points = _sample(generator, count, rng)
        return points, KDTree(real).query(points)[1][:, 0]
