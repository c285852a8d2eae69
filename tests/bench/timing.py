"""Interleaved medians, so that a machine whose speed drifts treats all contenders alike."""

import statistics
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """How much a section does. `tiny` is for the smoke test, whose figures mean nothing."""

    rounds: int = 5
    tiny: bool = False

    def pick(self, full, tiny):
        return tiny if self.tiny else full


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def timed(work):
    return lambda: seconds(work)


def interleave(contenders, size):
    """Each contender returns seconds, or a dict of them. Gives medians in ms, by `name` or `(name, key)`."""
    samples = {}
    for turn in range(1 + size.rounds):
        for name, contender in contenders.items():
            # OpenMP's threads spin for a while after the last contender's work.
            time.sleep(size.pick(0.02, 0))
            result = contender()
            found = (
                {(name, key): result[key] for key in result} if isinstance(result, dict) else {name: result}
            )
            for key, value in found.items() if turn else ():  # the first round warms up
                samples.setdefault(key, []).append(value * 1000)
    return {key: statistics.median(values) for key, values in samples.items()}
