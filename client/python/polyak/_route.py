"""Which way each tensor takes into a slot: from which device, and before or after `update` returns.

Working that out costs more than all else that the trainer waits for, and it rarely changes. So a route is
kept while the model's outline and the optimizers' tensors stay the same. It holds no tensor.
"""

from typing import Any

from . import _arrays
from ._arrays import Array
from ._devices import streamed_device
from ._model import Model
from ._overlap import Overlap


class Route:
    def __init__(
        self, model: Model, tensors: dict[int, Array], outline: object, overlap: Overlap | None
    ) -> None:
        """Without `overlap`, every tensor goes at once."""
        still = {index: t for index, t in tensors.items() if not model.entries[index].written_in_forward}
        #: Those that the optimizers write, and so could go late.
        self.candidates = list(overlap.candidates(still)) if overlap else []
        late = set(self.candidates if overlap and overlap.on else ())
        self.overlaps = bool(late)
        #: By device, or None for the host: the early tensors and the late ones.
        self.groups: dict[Any, tuple[list[int], list[int]]] = {}
        for index, tensor in tensors.items():
            self.groups.setdefault(streamed_device(tensor), ([], []))[index in late].append(index)
        self.late_spans = _arrays.Spans([tensors[index] for index in self.groups.get(None, ((), ()))[1]])
        self._outline, self._stepping = outline, overlap and overlap.outline()

    def still_holds(self, outline: object, overlap: Overlap | None) -> bool:
        return (
            outline is not None
            and outline is self._outline
            and self._stepping == (overlap and overlap.outline())
        )
