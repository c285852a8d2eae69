"""A model for Hugging Face's Trainer that keeps a record of its weights, and a quiet Trainer for it."""

import transformers
from torch import nn

from frameworks import ROWS, network, whole

DATA = [{"x": row, "labels": row[:2]} for row in ROWS]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.evaluated = []  # the weights, for each batch that is evaluated

    def forward(self, x, labels):
        if not self.training:
            # Not through state_dict, which would make FSDP2 reshard in the middle of this pass.
            tensors = (*self.named_parameters(), *self.named_buffers())
            self.evaluated.append({name: tensor.detach().clone() for name, tensor in tensors})
        output = self.net(x).float()
        return {"loss": (output - labels).square().mean(), "logits": output}


class Trail(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, args, state, control, model, **_):
        self.steps.append(whole(model))


def trainer(folder, *callbacks, model=None, parts=None, **options):
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model or Model(),
        transformers.TrainingArguments(str(folder), **(defaults | options)),
        train_dataset=DATA,
        eval_dataset=DATA[:4],
        callbacks=list(callbacks),
        **(parts or {}),
    )
