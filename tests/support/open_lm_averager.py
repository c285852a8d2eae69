"""What one item of open_lm's --averagers computes and saves, written from its formulas."""

from training import weights


class Averager:
    def __init__(self, model, item):
        self._method, *numbers = item.split("_")
        self._parameter = float(numbers[0]) if numbers else {"ema": 0.99}.get(self._method, 0.0)
        self._every = int(numbers[1]) if len(numbers) > 1 else 1
        self._model, self._average = model, weights(model)
        self._steps = self._folds = 0

    def step(self):
        self._steps += 1
        if self._steps % self._every or self._method == "none":
            return
        self._folds += 1
        eta = gamma = self._parameter
        share = 1 - gamma if self._method == "ema" else (eta + 1) / (eta + self._folds)
        for name, live in weights(self._model).items():
            self._average[name] = self._average[name].lerp(live, share) if live.is_floating_point() else live

    def state(self):
        return {
            "av_model_sd": weights(self._model) if self._method == "none" else dict(self._average),
            "step_counter": self._folds + 1,
            "update_counter": self._steps % self._every + 1,
            "freq": self._every,
            "method": self._method,
            "eta": self._parameter if self._method == "poly" else None,
            "gamma": self._parameter if self._method == "ema" else None,
        }
