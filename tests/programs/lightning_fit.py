"""`lightning_fit.py RANKS`: losses equal those with torch's loader, and a checkpoint resumes mid-epoch."""

import shutil
import sys
import threading

import lightning
import numpy as np
import torch
import zarr
from support import Stateful

import surefeed

RANKS = int(sys.argv[1])


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor([index / 32]) + 0.01 * torch.rand(1), index


class Data(lightning.LightningDataModule):
    def __init__(self, kind, **options):
        super().__init__()
        self.kind, self.options = kind, {"batch_size": 4, "num_workers": 2} | options

    def collate(self, samples):
        assert self.trainer.max_epochs == 2
        return torch.utils.data.default_collate(samples)

    def train_dataloader(self):
        return self.kind(Points(), shuffle=True, collate_fn=self.collate, **self.options)

    def val_dataloader(self):
        return self.kind(Points(), **self.options)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(1, 1), []
        self.unpicklable = threading.current_thread()

    def training_step(self, batch, _):
        loss = (self.layer(batch[0]) - 1).square().mean()
        self.steps.append((batch[1].tolist(), loss.item()))
        return loss

    def validation_step(self, batch, _):
        sampler = self.trainer.val_dataloaders.sampler
        assert (type(self.trainer.datamodule).__name__ == "Weighted") == isinstance(sampler, surefeed.EvaluationSampler)
        self.log("mean", batch[0].mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(data, resume=None, save=False, **options):
    lightning.seed_everything(0, workers=True)
    saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    at_end = lightning.pytorch.callbacks.ModelCheckpoint(
        "saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True
    )
    validated = lightning.pytorch.callbacks.ModelCheckpoint(
        "saved", "val{epoch}", "mean", save_top_k=-1, save_on_train_epoch_end=False
    )
    trainer = lightning.Trainer(
        **options,
        max_epochs=2,
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        logger=False,
        enable_checkpointing=save,
        callbacks=[saving, at_end, validated] * save,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model := Model(), data, ckpt_path=resume)
    if data is not None and isinstance(trainer.train_dataloader, surefeed.DataLoader):
        assert trainer.train_dataloader.stats().start_method == ("fork" if data.options["num_workers"] else "none")
    return model.steps, float(trainer.callback_metrics.get("mean", 0))


assert fit(Data(surefeed.DataLoader)) == fit(Data(torch.utils.data.DataLoader))
whole, _ = fit(Data(surefeed.DataLoader, seed=1), save=True)
assert [step[0] for step in whole[: len(whole) // 2]] != [step[0] for step in whole[len(whole) // 2 :]]
for step in (3, len(whole) // 2, len(whole) // 2 + 1):
    assert fit(Data(surefeed.DataLoader, seed=1), f"saved/step={step}.ckpt")[0] == whole[step:], step
for name in ("epoch=0", "valepoch=0"):
    assert fit(Data(surefeed.DataLoader, seed=1), f"saved/{name}.ckpt")[0] == whole[len(whole) // 2 :], name
assert fit(Data(surefeed.DataLoader, seed=1), reload_dataloaders_every_n_epochs=1)[0] == whole


class Chunks(Data):
    def train_dataloader(self):
        numbers = zarr.create_array({}, data=np.arange(64), chunks=(4,))
        rows = surefeed.ArrayDataset(numbers, batch_transform=lambda n: (n[:, None] / 64, n), cache_bytes=320)
        return self.kind(rows, sampler=surefeed.ChunkSampler(rows), **self.options)


steps, _ = fit(Chunks(surefeed.DataLoader, num_workers=1))
seen = torch.bincount(torch.tensor([indices for indices, _ in steps]).flatten(), minlength=64)
if RANKS > 1:
    torch.distributed.all_reduce(seen)
assert seen.tolist() == [2] * 64 and steps[0][0] != steps[len(steps) // 2][0]


class Stream(Data):
    def train_dataloader(self):
        offset = 100 * self.trainer.global_rank
        return self.kind(Stateful(lambda index: Points()[index + offset], 32), **self.options)


class Weighted(Data):
    def train_dataloader(self):
        return self.kind(Points(), sampler=torch.utils.data.WeightedRandomSampler(torch.ones(32), 32), **self.options)

    def val_dataloader(self):
        return self.kind(Points(), batch_size=4, sampler=surefeed.EvaluationSampler(range(5)))


def check_resume(make, *steps):
    if RANKS > 1:
        torch.distributed.barrier()
    if RANKS == 1 or torch.distributed.get_rank() == 0:
        shutil.rmtree("saved")
    whole, _ = fit(make(), save=True)
    for step in steps:
        assert fit(make(), f"saved/step={step}.ckpt")[0] == whole[step:], step


check_resume(lambda: Stream(surefeed.DataLoader, seed=1), 3, 7, 10)
check_resume(lambda: Weighted(surefeed.DataLoader, seed=1, num_workers=0), 2, 8 // RANKS + 1)
surefeed.install(seed=2)
check_resume(lambda: Data(torch.utils.data.DataLoader, num_workers=0), 2, 8 // RANKS + 1)
print("ok")
