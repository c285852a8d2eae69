"""Real modules with random weights; nothing is downloaded."""

import contextlib

import torch
from torch import nn


def _gpt2(**shape):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        return GPT2LMHeadModel(GPT2Config(**shape))


def _filled(model, dtype):
    """Repeats one block of random values, since drawing a billion takes longer than the benchmark."""
    model = model.to(dtype).to_empty(device="cpu")
    model.tie_weights()
    block = torch.randn(1 << 20).mul(0.02).to(dtype)
    for parameter in model.parameters():
        for part in parameter.detach().view(-1).split(len(block)):
            part.copy_(block[: len(part)])
    return model


def gpt2(size, dtype=torch.float32):
    return _filled(_gpt2(**size.pick({}, {"n_layer": 1, "n_embd": 2, "n_head": 1, "n_positions": 8})), dtype)


def gpt2_times_ten(size, dtype):
    return _filled(_gpt2(n_layer=size.pick(40, 2), n_embd=size.pick(1536, 12)), dtype)


def resnet50(size, dtype=torch.float32):
    from timm.models.resnet import Bottleneck, ResNet

    layers, channels = size.pick((3, 4, 6, 3), (1,) * 4), size.pick((64, 128, 256, 512), (4,) * 4)
    return ResNet(Bottleneck, layers, channels=channels).to(dtype)


def many_tensors(size):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(size.pick(1000, 10))))


def floats(model):
    """What an average holds, with tied tensors once."""
    return [t.detach() for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@contextlib.contextmanager
def hollow(model):
    """Empties the parameters for a while, so that copies of the model take no memory."""
    values = [parameter.data for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
    try:
        yield
    finally:
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.data = value


@contextlib.contextmanager
def one_thread():
    """On a very small network, torch's threads would only spin on the cores that the daemon needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
