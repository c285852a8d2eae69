"""A short cut to a module's `state_dict()`, which would be a third of what an update costs the trainer."""

from itertools import chain, repeat
from operator import attrgetter, contains, is_
from typing import Any

from torch import nn

_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_TENSORS = attrgetter("_parameters", "_buffers")
_CHILDREN = attrgetter("_modules")
_HIDDEN = attrgetter("_non_persistent_buffers_set")
_HOOKS = attrgetter("_state_dict_hooks", "_state_dict_pre_hooks")
_flat = chain.from_iterable


def _is_ordinary(module: nn.Module) -> bool:
    inherited = all(getattr(type(module), name) is getattr(nn.Module, name) for name in _METHODS)
    return inherited and all(isinstance(held, dict) for held in (*_TENSORS(module), _CHILDREN(module)))


class Tree:
    """Where each entry lies in the modules' own dicts. It holds no tensor, so it cannot give a stale one."""

    def __init__(self, root: nn.Module, entries: dict[str, Any]) -> None:
        named = list(root.named_modules(remove_duplicate=False))
        self._modules = [module for _, module in named]
        self._positions: dict[str, int] = {}
        if not all(map(_is_ordinary, self._modules)):
            return
        values, self._children, self._outline = self._look()
        keys = [
            f"{path}.{leaf}" if path else leaf for path, module in named for leaf in _flat(_TENSORS(module))
        ]
        positions = {key: i for i, key in enumerate(keys) if key in entries and entries[key] is values[i]}
        if list(positions) == list(entries):
            self._positions = positions

    def _look(self) -> tuple[list[Any], list[Any], object]:
        tensors = list(_flat(map(_TENSORS, self._modules)))
        children = list(map(_CHILDREN, self._modules))
        values = list(_flat(map(dict.values, tensors)))
        groups = [*tensors, *children, *map(_HIDDEN, self._modules)]
        outline = (
            list(map(type, self._modules)),
            list(map(len, groups)),
            list(_flat(groups)),
            [value is None for value in values],
        )
        return values, list(_flat(map(dict.values, children))), outline

    def is_usable(self) -> bool:
        """Whether no code of the model's own has a say in its state_dict."""
        if not self._positions or any(_flat(map(_HOOKS, self._modules))):
            return False
        attributes = list(map(vars, self._modules))
        return not any(any(map(contains, attributes, repeat(name))) for name in _METHODS)

    def entries(self, root: nn.Module) -> dict[str, Any] | None:
        """As `state_dict(keep_vars=True)`, for a usable tree; None if the modules have been rearranged."""
        values, children, outline = self._look()
        same = (
            root is self._modules[0] and outline == self._outline and all(map(is_, children, self._children))
        )
        return {key: values[i] for key, i in self._positions.items()} if same else None
