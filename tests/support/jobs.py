"""A job whose weights tell their step, for tests of the history."""

import numpy as np

import polyak


class Job:
    def __init__(self, endpoint, rules, size=4, name="job", **options):
        self.model = {"w": np.zeros(size, "float32"), "count": np.zeros((), "int64")}
        self.run = polyak.attach(self.model, rules, name=name, endpoint=endpoint, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run.close()

    def train(self, first, last, offset=0):
        for step in range(first, last + 1):
            self.model["w"][:] = step + offset
            self.model["count"][...] = step
            self.run.update(step)

    def value(self, average, **options):
        return self.run.fetch(average, **options).tensors["w"][0]
