"""Scripts that skip what they have seen by themselves, under frameworks that save the loader's state unasked."""

import itertools
import warnings

import accelerate
import datasets
import lightning
import torch
import transformers
from support import flat

import surefeed
from surefeed import DataLoader

warnings.simplefilter("ignore")


def prepared(**options):
    accelerate.utils.set_seed(0)
    accelerator = accelerate.Accelerator(cpu=True)
    return accelerator, accelerator.prepare(DataLoader(range(40), 4, shuffle=True, **options))


SKIPS = {
    "in the loop": lambda accelerator, loader: itertools.islice(loader, 3, None),
    "skip_first_batches": lambda accelerator, loader: accelerator.skip_first_batches(loader, 3),
    "not at all": lambda accelerator, loader: loader,
}
for (name, skip), seed, workers in itertools.product(SKIPS.items(), (None, 0), (0, 2)):
    if name == ("not at all" if seed is None else "in the loop"):  # `seed` asks the loader to skip
        continue
    (accelerator, loader), whole = prepared(seed=seed, num_workers=workers), []
    list(loader)
    for batch in loader:
        whole += batch.tolist()
        if len(whole) == 12:
            accelerator.save_state("accelerate")
    accelerator, loader = prepared(seed=seed, num_workers=workers)
    accelerator.load_state("accelerate")
    assert flat(skip(accelerator, loader)) == whole[12:], (name, seed, workers)


class Remaining(torch.utils.data.IterableDataset):
    def __init__(self, done):
        self.done = done

    def __iter__(self):
        return iter(range(self.done, 40))


class Module(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.weight, self.make, self.seen, self.done = torch.nn.Parameter(torch.zeros(1)), make, [], 0

    def on_load_checkpoint(self, checkpoint):
        self.done = 4 * checkpoint["global_step"]

    def train_dataloader(self):
        return self.make(self.done)

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


for number, make in enumerate(
    [
        lambda done: DataLoader(range(40), 4, sampler=(index for index in range(done, 40))),
        lambda done: DataLoader(Remaining(done), 4),
        lambda done: DataLoader(Remaining(done), 4, num_workers=1),
    ]
):
    for start in (None, f"{number}/step=3.ckpt"):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(str(number), "{step}", save_top_k=-1, every_n_train_steps=3)
        trainer = lightning.Trainer(max_epochs=1, logger=False, callbacks=saver, enable_progress_bar=False)
        trainer.fit(module := Module(make), ckpt_path=start)
    assert module.seen == list(range(12, 40)), (number, module.seen)

with torch.inference_mode():
    stream = datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(2).shuffle(seed=0, buffer_size=8)
loader = DataLoader(stream, 16, seed=0)
first, second = (next(iter(loader))["x"].tolist() for _ in range(2))
assert first != second and sorted(first) == sorted(second)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, x):
        self.seen.append(x.tolist())
        return {"loss": self.weight.sum()}


def train(checkpoint=None):
    model, stream = Model(), surefeed.ShardStream([0, 8], lambda start: ({"x": start + row} for row in range(8)))
    settings = {"per_device_train_batch_size": 4, "max_steps": 15, "save_steps": 1, "use_cpu": True, "report_to": []}
    arguments = transformers.TrainingArguments("trainer", disable_tqdm=True, **settings)
    transformers.Trainer(model, arguments, train_dataset=stream).train(resume_from_checkpoint=checkpoint)
    return model.seen


surefeed.install(seed=0)
whole = train()
for step in (2, 6, 8, 9):
    assert train(f"trainer/checkpoint-{step}") == whole[step:], step
print("ok")
