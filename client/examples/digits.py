"""Trains a small network on scikit-learn's digits while a second process scores its averages over TCP."""

import argparse
import multiprocessing
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import polyak

EPOCHS, BATCH, TRAINING = 40, 25, 1000
STEPS = EPOCHS * TRAINING // BATCH
AVERAGES = {
    "live": polyak.Latest(),
    "ema": polyak.EMA(0.99),
    "swa": polyak.SWA(start=STEPS // 2),
    "poly": polyak.Poly(8),
    "power": polyak.PowerEMA(sigma_rel=0.1),
}
Data = tuple[torch.Tensor, torch.Tensor]


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))


def split_digits() -> tuple[Data, Data]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    return (x[:TRAINING], y[:TRAINING]), (x[TRAINING:], y[TRAINING:])


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    return float((model.eval()(data[0]).argmax(1) == data[1]).float().mean() * 100)


def evaluate(endpoint: str, results: Connection) -> None:
    """The evaluator's process: it shares nothing with the trainer but the endpoint."""
    torch.set_num_threads(1)
    model, (_, held_out) = build_model(), split_digits()
    scores: dict[str, dict[int, float]] = {name: {} for name in AVERAGES}
    with polyak.connect(endpoint) as daemon:
        results.send("ready")
        for version in daemon.watch("digits", "live"):
            for name, rule in AVERAGES.items():
                if isinstance(rule.start, int) and version.step > rule.start:
                    step = daemon.load_into(model, "digits", name)
                    scores[name][step] = accuracy(model, held_out)
            if version.step == STEPS:
                break
    results.send(scores)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, run: polyak.Run, data: Data) -> None:
    for _ in tqdm(range(EPOCHS), desc="training", unit="epoch"):
        for batch in torch.randperm(TRAINING).split(BATCH):
            noisy = data[0][batch] + 0.3 * torch.randn(BATCH, 64)
            loss = nn.functional.cross_entropy(model(noisy), data[1][batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.update()


def print_table(scores: dict[str, dict[int, float]]) -> None:
    print(f"\n{'weights':8}{'versions scored':>17}{'final step':>12}{'accuracy':>10}{'live':>9}")
    for name, by_step in scores.items():
        print(
            f"{name:8}{len(by_step):17}{max(by_step):12}{by_step[STEPS]:9.1f}%{scores['live'][STEPS]:8.1f}%"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("digits-ema.safetensors"))
    output = parser.parse_args().output

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, (training, held_out) = build_model(), split_digits()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=1e-3)
    sidecar = polyak.Sidecar(listen="tcp://127.0.0.1:0", insecure=True)
    with polyak.attach(model, AVERAGES, name="digits", optimizer=optimizer, endpoint=sidecar) as run:
        daemon = run.status()["daemon"]
        print(f"polyakd is on {daemon['listen'][-1]}, with {daemon['kernels']} kernels")
        context = multiprocessing.get_context("spawn")
        results, theirs = context.Pipe(duplex=False)
        evaluator = context.Process(target=evaluate, args=(daemon["listen"][-1], theirs), daemon=True)
        evaluator.start()
        theirs.close()
        results.recv()

        train(model, optimizer, run, training)
        run.export("ema", output)
        print_table(results.recv())
        evaluator.join()

    exported = build_model()
    exported.load_state_dict(load_file(output))
    print(f"\n{output}, loaded with plain safetensors, scores {accuracy(exported, held_out):.1f}%")


if __name__ == "__main__":
    main()
