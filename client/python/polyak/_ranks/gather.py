"""Export of a sharded run."""

from .._errors import InvalidError


class Gathering:
    def __init__(self, *_: object) -> None:
        pass

    def export(self, *_: object) -> None:
        raise InvalidError("a sharded run cannot be exported yet; use fetch")
