"""Accelerate and the Trainer give torch's losses on surefeed, and with a seed resume at the next batch."""

from pathlib import Path

import accelerate
import torch
import transformers

import surefeed
from surefeed._base import processes


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        assert bool(processes.current_worker()) == INSTALLED
        with open("loaded", "a") as file:
            file.write("x")
        return {"input_ids": torch.randint(20, (6,)), "labels": index % 2}


def model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))


def with_accelerate(kind):
    accelerator, network = accelerate.Accelerator(cpu=True), model()
    parts = network, torch.optim.SGD(network.parameters(), 0.1), kind(Tokens(), 4, shuffle=True, num_workers=2)
    network, optimizer, loader = accelerator.prepare(*parts)
    losses = []
    for batch in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        accelerator.backward(loss := network(**batch).loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def with_trainer(resume=None):
    options = {"dataloader_num_workers": 2, "logging_steps": 1, "save_steps": 1, "report_to": "none"}
    arguments = transformers.TrainingArguments("out", num_train_epochs=2, use_cpu=True, disable_tqdm=True, **options)
    trainer = transformers.Trainer(model(), arguments, train_dataset=Tokens())
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


INSTALLED = False
expected = with_accelerate(torch.utils.data.DataLoader), with_trainer()
INSTALLED = True
assert with_accelerate(surefeed.DataLoader) == expected[0]


def loading(action):
    """What it gives, and how many samples it has loaded."""
    Path("loaded").write_text("")
    return action(), len(Path("loaded").read_text())


def prepared():
    accelerator = accelerate.Accelerator(cpu=True, device_placement=False)
    return accelerator, accelerator.prepare(surefeed.DataLoader(Tokens(), 4, shuffle=True, seed=3, num_workers=2))


def tokens(*loaders):
    return [batch["input_ids"].tolist() for loader in loaders for batch in loader]


(accelerator, loader), whole = prepared(), []
for batch in (batch for _ in range(3) for batch in loader):
    whole.append(batch["input_ids"].tolist())
    accelerator.save_state(f"step{len(whole)}")
for step, epochs in ((2, 3), (6, 2), (9, 2)):
    accelerator, loader = prepared()
    accelerator.load_state(f"step{step}")
    assert loading(lambda: tokens(*[loader] * epochs)) == (whole[step:], 4 * (18 - step)), step  # noqa: B023
accelerator, loader = prepared()
accelerator.load_state("step9")  # a script that also skips, as it had to under torch
assert tokens(accelerator.skip_first_batches(loader, 3), loader) == whole[9:]
moved = surefeed.DataLoader(range(4), 4, device="meta")
assert next(iter(accelerator.prepare(moved))).is_meta

surefeed.install()
assert (with_accelerate(surefeed.DataLoader), with_trainer()) == expected and len(expected[1]) == 6
surefeed.install(seed=5)
losses = with_trainer()
for step in (1, 3, 4):
    assert loading(lambda: with_trainer(f"out/checkpoint-{step}")) == (losses, 8 * (6 - step)), step  # noqa: B023
print("ok")
