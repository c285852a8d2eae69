"""Two real architectures, built from configs, and a training job for them.

As a script, it trains, checkpoints, trains on, and then waits to be killed.
"""

import sys

import torch

import polyak

AVERAGES = {"ema": polyak.EMA(0.9, warmup="ratio"), "swa": polyak.SWA(start=1, every=2)}
SAVED_STEP, LAST_STEP = 3, 6


class Job:
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.model = self.build()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.run = polyak.attach(self.model, AVERAGES, optimizer=self.optimizer)

    def train(self, first, last):
        self.model.train()
        for step in range(first, last + 1):
            torch.manual_seed(step)  # for the batch and for dropout
            self.optimizer.zero_grad()
            logits, labels = self.predict(self.model)
            torch.nn.functional.cross_entropy(logits.float(), labels).backward()
            self.optimizer.step()
            self.run.update()

    def validate(self, model):
        torch.manual_seed(0)
        with torch.no_grad():
            return self.predict(model.eval())[0]

    def save(self, path):
        torch.save([part.state_dict() for part in (self.model, self.optimizer, self.run)], path)

    def load(self, path):
        states = torch.load(path, weights_only=True)
        for part, state in zip((self.model, self.optimizer, self.run), states, strict=True):
            part.load_state_dict(state)


class ResNet(Job):
    def build(self):
        import timm

        return timm.create_model("resnet18", num_classes=10).to(memory_format=torch.channels_last)

    def predict(self, model):
        images = torch.randn(4, 3, 32, 32).contiguous(memory_format=torch.channels_last)
        return model(images), torch.randint(10, (4,))


class GPT2(Job):
    def build(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"vocab_size": 128, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
        config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, dtype="bfloat16")
        return GPT2LMHeadModel(config).bfloat16()

    def predict(self, model):
        tokens = torch.randint(128, (2, 9))
        return model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten()


if __name__ == "__main__":
    torch.set_num_threads(1)
    job = globals()[sys.argv[1]]()
    job.train(1, SAVED_STEP)
    job.save(sys.argv[2])
    job.train(SAVED_STEP + 1, SAVED_STEP + 1)
    print(job.run.status()["daemon"]["pid"], flush=True)
    sys.stdin.read()
