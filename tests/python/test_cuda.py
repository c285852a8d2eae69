"""Copies on streams. Without a GPU, the same code runs on torch.cpu's streams and events."""

import copy

import pytest
import torch
from torch import nn

import polyak
from polyak import _devices
from polyak._copies import DeviceCopy, Slot, device_digest
from training import HALF, LATEST, assert_same, batch, fill, network, overlap_mode

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def cpu_streams(monkeypatch):
    monkeypatch.setattr(_devices, "STREAMED_TYPES", ("cpu",))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("cpu_streams")
    return request.param


def on_host(model):
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def step(model, optimizer, index):
    optimizer.zero_grad()
    model(batch(index).to(model[0].weight)).square().mean().backward()
    optimizer.step()


def overlapping(attach, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = attach(model, LATEST, optimizer=optimizer)
    run.update()
    optimizer.step()
    assert overlap_mode(run) == "overlap"
    return optimizer, run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("overlap", [False, True])
def test_streamed_copies_give_the_bits_of_host_copies(attach, device, dtype, overlap):
    model = network().to(device, dtype)
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    run = attach(model, HALF, optimizer=optimizer if overlap else None)
    history = [on_host(model)]
    for index in range(6):
        step(model, optimizer, index)
        history.append(on_host(model))
        run.update()
    averages = run.state_dict()["averages"]
    assert overlap_mode(run) == ("overlap" if overlap else "blocking")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_devices, "STREAMED_TYPES", ())
        reference = attach(tensors := history[0], HALF)
        for values in history[1:]:
            tensors.update(values)
            reference.update()
    assert_same(averages, reference.state_dict()["averages"])


def test_a_nan_from_a_device_is_rejected(attach, device):
    optimizer, run = overlapping(attach, model := network().to(device))
    model[3].bias.grad = torch.full_like(model[3].bias, torch.nan)
    optimizer.step()
    with pytest.warns(polyak.PolyakWarning, match="'3.bias'"):
        run.update()
        run.flush()
    assert run.status()["step"] == 1


@pytest.mark.parametrize(
    "write", [lambda w: w[5, 7].add_(1), lambda w: w.fill_(9), torch.Tensor.zero_, torch.Tensor.neg_]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_during_a_streamed_copy_rejects_it(attach, device, monkeypatch, dtype, write):
    _, run = overlapping(attach, model := fill(nn.Linear(64, 64), 1).to(device, dtype))
    enqueue = DeviceCopy._enqueue

    def racing(self, tensors):
        enqueue(self, tensors)
        if tensors:
            write(model.weight.data)

    monkeypatch.setattr(DeviceCopy, "_enqueue", racing)
    with pytest.warns(polyak.PolyakWarning, match="rejected"):
        run.update()
        run.flush()
    assert (run.status()["step"], overlap_mode(run)) == (1, "blocking")


def test_the_checksum_takes_every_dtype_and_layout(device):
    square = torch.arange(16.0, device=device).view(4, 4)
    tensors = [square.t(), square[0, 1], square.half(), square.double()[::2], torch.complex(square, square)]
    tensors.append(torch.full((3,), torch.nan, device=device))
    assert device_digest(tensors).equal(device_digest([tensor.contiguous() for tensor in tensors]))


def test_streams_wait_for_each_other_in_the_right_order(attach, cpu_streams, monkeypatch):
    optimizer, run = overlapping(attach, network())
    trainer, log = torch.cpu.current_stream(), []
    enqueue, fill_slot = DeviceCopy._enqueue, Slot.fill

    def name(stream):
        return "trainer" if stream is trainer else "side"

    class Event:
        def record(self, stream):
            self.after = f"{name(stream)} to copy {sum('copies' in line for line in log)} parts"

        def wait(self, stream):
            log.append(f"trainer waits for {self.after}")

        def synchronize(self):
            log.append(f"host waits for {self.after}")

    def logged_enqueue(self, tensors):
        log.append(f"{name(torch.cpu.current_stream())} copies {len(tensors)} tensors")
        enqueue(self, tensors)

    monkeypatch.setattr(torch.cpu, "Event", Event)
    monkeypatch.setattr(
        torch.cpu.Stream, "wait_stream", lambda a, b: log.append(f"{name(a)} follows {name(b)}")
    )
    monkeypatch.setattr(DeviceCopy, "_enqueue", logged_enqueue)
    monkeypatch.setattr(Slot, "fill", lambda *given: (log.append("host checks the slot"), fill_slot(*given)))
    run.update()
    log.append("trainer runs forward")
    optimizer.step()
    log.append("trainer has stepped")
    run.wait()
    assert [line for line in log if not line.startswith("host")] == [
        "side follows trainer",
        "side copies 3 tensors",
        "side copies 6 tensors",
        "trainer waits for side to copy 1 parts",
        "trainer runs forward",
        "trainer waits for side to copy 2 parts",
        "trainer has stepped",
    ]
    host = [line for line in log if line.startswith("host")]
    assert host[:2] == ["host waits for side to copy 2 parts", "host checks the slot"]


def test_swaps_loads_and_frozen_tensors_work_on_a_device(attach, device):
    model = network().to(device)
    model[0].requires_grad_(False)
    run = attach(model, HALF, frozen="once")
    step(model, torch.optim.SGD(model.parameters(), 0.1), 0)
    run.update()
    live, average = on_host(model), run.fetch("ema").tensors
    with run.applied("ema"):
        assert_same(on_host(model), average)
    assert_same(on_host(model), live)
    run.load_into(other := copy.deepcopy(model), "ema")
    run.reset()
    run.set("ema", other, step=1)
    run.load_state_dict(run.state_dict())
    assert_same(run.fetch("ema").tensors, average)


@pytest.mark.parametrize(("code", "calls"), [(0, ["register", "unregister"]), (1, ["register"])])
def test_a_slot_is_pinned_once_and_a_refusal_is_only_reported(monkeypatch, code, calls):
    made = []

    class Runtime:
        def cudaHostRegister(self, memory, size, flags):
            made.append(("register", memory))
            return code

        def cudaHostUnregister(self, memory):
            made.append(("unregister", memory))
            return 0

    monkeypatch.setattr(torch.cuda, "cudart", Runtime)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    devices = _devices.Devices()
    for _ in range(2):
        devices.pin(Slot(None, 4096, 8192, 1), torch.device("cuda", 0))
    assert devices.pinned is (code == 0)
    devices.unpin()
    assert made == [(call, 4096) for call in calls]


@needs_gpu
def test_slots_are_pinned(attach):
    (run := attach(network().cuda(), LATEST)).update()
    assert run.status()["pinned"] is True


@needs_gpu
def test_the_copy_follows_queued_work_and_precedes_the_next_step(attach):
    with torch.cuda.stream(torch.cuda.Stream()):
        optimizer, run = overlapping(attach, model := fill(nn.Linear(4096, 4096), 0).cuda())
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, -10)
        torch.cuda._sleep(10**9)  # keeps the stream behind the host
        optimizer.step()
        run.update()
        optimizer.step()
        assert (run.fetch("latest").tensors["weight"] == 1).all()
        assert run.status()["rejected"] == 0


@needs_gpu
def test_nothing_of_the_models_size_is_allocated_on_the_gpu(attach):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, run = overlapping(attach, model)
    run.update()
    with run.applied("latest"):
        run.state_dict()
    assert torch.cuda.max_memory_allocated() - before < model[0].weight.nbytes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_may_span_devices(attach):
    model = nn.ModuleList(nn.Linear(8, 8, device=device) for device in ("cuda:1", "cpu", "cuda:0"))
    _, run = overlapping(attach, model)
    run.update()
    assert_same(run.fetch("latest").tensors, on_host(model))
