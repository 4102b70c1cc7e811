"""Trains the arms that a run still needs side by side on its workers, and keeps each piece as it ends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..engines.pool import Future, Pool
from ..store.checkpoint import Checkpoint, Pace
from .answers import Answers, Exam
from .arms import ARMS, Questions, Scored
from .cohort import Cohort
from .setup import Setup

OnPiece = Callable[[int, int], None]
"""Gets the pieces that have ended, and all pieces."""

_ALONE_PARTS = 16


@dataclass(frozen=True)
class _Piece:
    fold: int
    arm: str
    part: int
    parts: int

    @property
    def key(self) -> str:
        return f"{self.fold}-{self.arm}-{self.part}"


def _work(shared: Any, questions: Questions, piece: _Piece) -> Scored:
    federation = shared.federation if isinstance(shared, Cohort) else shared
    return ARMS[piece.arm](federation, questions, piece.part, piece.parts)


class Comparison:
    def __init__(self, setup: Setup, arms: list[str], path: Path | None = None) -> None:
        """Finished pieces are kept at `path`. After more rounds they are all trained again."""
        self.setup, self.arms, self.path = setup, arms, path
        self.folds = max(1, len(setup.division.folds))
        parts = {"alone": min(_ALONE_PARTS, len(setup.federation.active))}
        self.pieces = [
            _Piece(fold, arm, part, parts.get(arm, 1))
            for fold in range(self.folds)
            for arm in sorted(arms, key=list(ARMS).index)
            for part in range(parts.get(arm, 1))
        ]
        self._values = {"rounds": setup.settings.schedule.rounds}
        saved = Checkpoint.load(path) if path and path.exists() else None
        self.done: dict[str, Scored] = saved.groups if saved and saved.values == self._values else {}
        self.exams: dict[int, Exam] = {}

    @property
    def is_over(self) -> bool:
        return all(piece.key in self.done for piece in self.pieces)

    def _to_do(self, pool: Pool, resident: Any) -> Iterator[tuple[Any, Any, _Piece]]:
        """Prepare one turn at a time, so that few encoded tables are held at once."""
        for fold in range(self.folds):
            setup = self.setup.fold(fold) if self.setup.division.folds else self.setup
            self.exams[fold] = Exam.of(setup)
            if pieces := [piece for piece in self.pieces if piece.fold == fold and piece.key not in self.done]:
                shared = resident if setup is self.setup and resident is not None else pool.put(setup.federation)
                questions = pool.put(self.exams[fold].questions)
                yield from ((shared, questions, piece) for piece in pieces)

    def run(self, pool: Pool, resident: Any = None, on_piece: OnPiece = lambda done, total: None) -> dict[str, Answers]:
        running: dict[Future, tuple[int, _Piece]] = {}
        idle, pace = list(range(pool.workers)), Pace()

        def finish_one() -> None:
            worker, piece = running.pop(future := pool.first_done(list(running)))
            self.done[piece.key] = future.result()
            idle.append(worker)
            if self.path and (pace.due or self.is_over):
                with pace.saving():
                    Checkpoint(dict(sorted(self.done.items())), self._values).save(self.path)
            on_piece(len(self.done), len(self.pieces))

        for shared, questions, piece in self._to_do(pool, resident):
            if not idle:
                finish_one()
            worker = idle.pop()
            running[pool.call(worker, _work, shared, questions, piece)] = worker, piece
        while running:
            finish_one()
        return {arm: Answers.joined([self._answers(fold, arm) for fold in range(self.folds)]) for arm in self.arms}

    def _answers(self, fold: int, arm: str) -> Answers:
        parts = [
            found for piece in self.pieces if (piece.fold, piece.arm) == (fold, arm) and (found := self.done[piece.key])
        ]
        order = np.argsort(np.concatenate([part["places"] for part in parts]))
        scores, thresholds = (
            np.concatenate([part[name] for part in parts])[order] for name in ("scores", "thresholds")
        )
        return self.exams[fold].answers(scores, thresholds)
