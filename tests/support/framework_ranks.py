"""Under torchrun: trains in each framework on every rank, and writes how each job went to FOLDER/JOB.RANK."""

import runpy
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import lightning_jobs
import polyak.lightning
import polyak.transformers
import transformers_jobs
from daemons import ROOT
from frameworks import RULES, assert_close, from_rank_0, reference, taken_out, whole
from training import assert_same


class Sharded(lightning_jobs.Module):
    def configure_model(self):
        if not hasattr(self.net, "reshard"):
            fully_shard(self.net[0], mesh=self.device_mesh["data_parallel"])
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def in_lightning(folder, kind, strategy):
    def trainer(*callbacks):
        return lightning_jobs.trainer(*callbacks, devices=2, strategy=strategy(), max_epochs=2)

    averaging, module = polyak.lightning.Averaging(RULES), kind()
    fitted = trainer(averaging, lightning_jobs.every_checkpoint(folder, every_n_train_steps=2))
    fitted.fit(module)
    fitted.validate(module, verbose=False)
    fitted.save_checkpoint(folder / "after.ckpt")
    assert_same(whole(module), module.trail[6])
    trail = from_rank_0(module.steps())
    for step, weights in module.evaluated[1:]:
        assert_close(weights, reference(trail[:step])["ema"])
    found = taken_out(averaging, module)
    assert_close(found, reference(trail))

    trainer(resumed := polyak.lightning.Averaging(RULES)).fit(
        again := kind(), ckpt_path=folder / "step=4.ckpt"
    )
    assert list(again.trail) == [5, 6] or list(again.trail) == [4, 5, 6]
    assert_same(taken_out(resumed, again), found)

    trainer(polyak.lightning.Averaging(RULES)).test(
        again := kind(), ckpt_path=folder / "after.ckpt", verbose=False
    )
    assert_same(again.evaluated[-1][1], found["ema"])


def lightning_ddp(folder):
    in_lightning(folder, lightning_jobs.Module, lambda: "ddp")


def lightning_fsdp2(folder):
    in_lightning(folder, Sharded, lambda: ModelParallelStrategy(2, 1))


def lightning_fsdp2_in_one_file(folder):
    in_lightning(folder, Sharded, lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False))


def transformers_ddp(folder):
    def train(resume=None, **options):
        averaging, trail = polyak.transformers.Averaging(RULES), transformers_jobs.Trail()
        trained = transformers_jobs.trainer(folder, trail, averaging, ddp_backend="gloo", **options)
        trained.train(resume)
        assert isinstance(trained.model_wrapped, DistributedDataParallel)
        return trained, from_rank_0(trail.steps), averaging

    trained, trail, averaging = train(eval_strategy="epoch", save_strategy="steps", save_steps=3)
    trained.evaluate()
    assert_close(trained.model.evaluated, [reference(trail[:step])["ema"] for step in (2, 4, 6, 6)])
    found = taken_out(averaging, transformers_jobs.Model())
    assert_close(found, reference(trail))
    _, rest, resumed = train(str(folder / "checkpoint-3"))
    assert len(rest) == 3
    assert_same(taken_out(resumed, transformers_jobs.Model()), found)


def transformers_fsdp2(folder):
    """Accelerate turns FSDP on only for an accelerator, so its state is told that it has one."""
    AcceleratorState._reset_state(reset_partial_state=True)

    def train(resume=None, **options):
        averaging, trail = polyak.transformers.Averaging(RULES), transformers_jobs.Trail()
        trained = transformers_jobs.trainer(folder, trail, averaging, ddp_backend="gloo", **options)
        state = trained.accelerator.state
        state.distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
        )
        trained.is_fsdp_enabled = True
        trained.train(resume)
        assert isinstance(trained.model.net[0].weight, DTensor)
        return trained, from_rank_0(trail.steps), averaging

    trained, trail, averaging = train(eval_strategy="epoch", save_strategy="steps", save_steps=3)
    trained.evaluate()
    assert_close(trained.model.evaluated, [reference(trail[:step])["ema"] for step in (2, 4, 6, 6)])
    found = taken_out(averaging, trained.model)
    assert_close(found, reference(trail))
    again, rest, resumed = train(str(folder / "checkpoint-3"))
    assert len(rest) == 3
    assert_same(taken_out(resumed, again.model), found)


def accelerate_ddp(folder):
    def run(output, *arguments):
        AcceleratorState._reset_state(reset_partial_state=True)
        sys.argv = ["", str(output), "--cpu", "--epochs", "3", *map(str, arguments)]
        with mock.patch.object(Accelerator, "end_training"):  # it would end the group that the jobs share
            runpy.run_path(str(ROOT / "client/examples/accelerate_loop.py"), run_name="__main__")
        distributed.barrier()
        return load_file(output / "ema.safetensors")

    assert_same(run(folder / "a"), run(folder / "b", "--resume", folder / "a/epoch-1"))


def main(folder, *jobs):
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", polyak.PolyakWarning)
    torch.distributed.init_process_group("gloo")
    for job in jobs:
        verdict = Path(folder) / f"{job}.{distributed.get_rank()}"
        try:
            globals()[job](Path(folder) / job)
        except BaseException:
            verdict.write_text(traceback.format_exc())
            raise
        verdict.write_text("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
