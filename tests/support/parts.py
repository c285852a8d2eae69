"""The parts of a sharded run, written through the wire, so that tests can put them out of step."""

import numpy as np

from wire import Client, section


def boxes(shape, cuts):
    """Slices for a grid with the given edges in each dimension."""
    edges = [[0, *inner, size] for inner, size in zip(cuts, shape, strict=True)]
    grid = np.ndindex(*(len(edge) - 1 for edge in edges))
    return [tuple(slice(edge[i], edge[i + 1]) for edge, i in zip(edges, at, strict=True)) for at in grid]


class Part:
    """One box of a float32 tensor "w"."""

    def __init__(self, client: Client, name, shape, box, rule="Latest()", cohort=7):
        self.client, self.box, self.cohort = client, box, cohort
        tensor = {
            "name": "w",
            "dtype": "float32",
            "shape": [cut.stop - cut.start for cut in box],
            "global_shape": list(shape),
            "offset": [cut.start for cut in box],
        }
        client.attach(name, {"a": rule}, tensor)

    def offer(self, whole, step):
        client = self.client
        if whole[self.box].size:
            client.push(section(np.ascontiguousarray(whole[self.box]).ravel()))
        commit = client.commit_of(step)
        commit["schedule"]["cohort"] = self.cohort
        client.call(commit=commit)
