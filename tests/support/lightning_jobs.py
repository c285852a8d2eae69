"""A LightningModule that keeps a record of its weights, and a quiet Trainer for it."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from frameworks import ROWS, network, whole


class Batches:
    """A loader with a state, which Lightning needs to resume in the middle of an epoch."""

    def __init__(self, rows=ROWS):
        self.batches, self.next = rows.split(4), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.next %= len(self)
        while self.next < len(self):
            self.next += 1
            yield self.batches[self.next - 1]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Recording:
    def __init__(self):
        super().__init__()
        self.net = network()
        self.trail = {}  # the weights, by global_step
        self.evaluated = []  # global_step and the weights, for each evaluation

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)

    def train_dataloader(self):
        return Batches(ROWS.roll(self.global_rank, 0))

    def val_dataloader(self):
        return DataLoader(ROWS[:4], batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader

    def training_step(self, batch, index):
        return self.net(batch).float().square().mean()

    def on_train_batch_end(self, *_):
        if self.global_step and self.global_step not in self.trail:
            self.trail[self.global_step] = whole(self)

    def validation_step(self, batch, index):
        self.evaluated.append((self.global_step, whole(self)))
        return self.net(batch)

    def test_step(self, batch, index):
        return self.validation_step(batch, index)

    def predict_step(self, batch, index):
        return self.validation_step(batch, index)

    def steps(self, count=None):
        return list(self.trail.values())[:count]


class Module(Recording, pl.LightningModule):
    pass


def trainer(*callbacks, package=pl, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 3,
        "accumulate_grad_batches": 3,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, package.callbacks.Checkpoint) for c in callbacks),
    }
    return package.Trainer(callbacks=list(callbacks), **(defaults | options))


def every_checkpoint(folder, **options):
    return pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)
