"""What is worth saying about the rows that a model has scored."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from ..datasets.dataset import NO_CLIENT, Dataset
from ..datasets.encode import Categories
from ..datasets.errors import counted, listed
from ..datasets.scaling import has_cycle
from ..datasets.streams import devices_of
from .health import OK, WARMING_UP
from .model import Model

_MOST_NOTES, _MOST_STATUSES = 20, 1000
_OFTEN = 0.1


class Remarks:
    """Counts over all blocks, in bounded memory. Going through it gives the sentences."""

    def __init__(self, model: Model, known_devices: Iterable[str], stand_in: str | None, has_state: bool) -> None:
        """`stand_in` names the rows of --calibrate, where they serve every new device."""
        self.model, self.known_devices, self.stand_in, self.has_state = model, set(known_devices), stand_in, has_state
        self.notes, self.new_devices = dict[str, None](), dict[str, None]()
        self.new_labels, self.new_words, self.words = Counter[str](), Counter[str](), Counter[str]()
        self.statuses, self.repeats, self.late = Counter[str](), 0, 0
        self._follows_the_day = any(map(has_cycle, model.scales.values()))

    def note(self, *notes: str) -> None:
        self.notes |= dict.fromkeys(notes[: _MOST_NOTES - len(self.notes)])

    def add(self, block: Dataset) -> None:
        self.note(*block.notes)
        if self._follows_the_day and not block.dated:
            self.note("The rows have no dates, so a reading that is only odd for its time of day raises no alarm.")
        self.new_labels.update(block.new_labels)
        if self.known_devices:
            device, names = devices_of(block, self.model.blueprint.by_file)
            present = (names[each] for each in pd.unique(device))
            self.new_devices |= {name: None for name in present if name not in self.known_devices}
        for feature in self.model.blueprint.encoder.features:
            if isinstance(feature, Categories):
                words = pd.Categorical(block.features[feature.name]).dropna()
                self.words[feature.name] += len(words)
                self.new_words[feature.name] += int(np.sum(feature.codes(words) < 0))

    def count_statuses(self, status: pd.Categorical) -> None:
        for word, count in zip(status.categories, np.bincount(status.codes).tolist(), strict=False):
            if count and (word in self.statuses or len(self.statuses) < _MOST_STATUSES):
                self.statuses[word] += count

    def __iter__(self) -> Iterator[str]:
        yield from self.notes
        yield from self.about_rows()
        yield from self.about_devices(list(self.new_devices))

    def about_rows(self) -> Iterator[str]:
        if self.new_labels:
            yield (
                f"The model knows no label {listed(list(self.new_labels))}, so it is scored as wrong on "
                f"{counted(self.new_labels.total(), 'row')}."
            )
        for name, count in (+self.new_words).items():
            share = "Every word" if count == self.words[name] else f"In {counted(count, 'row')}, the word"
            yield f"{share} of {name!r} is new to the model, and is ignored."
        if self.repeats:
            yield f"Left out {counted(self.repeats, 'row')} that came before, or from a time that was scored long ago."
        if self.late:
            yield f"{counted(self.late, 'row')} came late. A late row is scored without its device's history."
        yield from self._about_status()

    def _about_status(self) -> Iterator[str]:
        faults = {word: count for word, count in self.statuses.most_common() if word not in (OK, WARMING_UP)}
        if faults:
            yield (
                f"A sensor is dead, stuck or out of range in {counted(sum(faults.values()), 'row')}. "
                f"See the column 'status', where the commonest fault is {next(iter(faults))!r}."
            )
        if (young := self.statuses[WARMING_UP]) > _OFTEN * self.statuses.total():
            advice = "" if self.has_state else " If the rows arrive in pieces, pass --state FILE with each."
            yield f"The model is still warming up in {counted(young, 'row')}, for lack of earlier rows.{advice}"

    def about_devices(self, new: list[str]) -> Iterator[str]:
        what = "scale" if self.model.scales else "weights"
        if self.stand_in is not None:
            if len(new) > 1:
                yield f"The same rows, those of {self.stand_in}, calibrate each of {listed(new)}."
            return
        if NO_CLIENT in new:
            yield f"Rows that name no device get the fleet's {what}. Say whose they are with --client."
        if names := [name for name in new if name != NO_CLIENT]:
            advice = " Pass a stretch of their normal rows as --calibrate." if self.model.scales else ""
            yield f"The run never trained on {listed(names)}, so they get the fleet's {what}.{advice}"
