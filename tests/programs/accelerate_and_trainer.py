"""Accelerate's prepare() warns without install(); with it, it and the Trainer give torch's losses on surefeed."""

import warnings

import accelerate
import torch
import transformers

import surefeed
from surefeed._base import worker_context


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        assert bool(worker_context.current()) == INSTALLED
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


def with_trainer():
    options = {"dataloader_num_workers": 2, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    arguments = transformers.TrainingArguments("out", num_train_epochs=2, use_cpu=True, disable_tqdm=True, **options)
    trainer = transformers.Trainer(model(), arguments, train_dataset=Tokens())
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


INSTALLED = False
expected = with_accelerate(torch.utils.data.DataLoader), with_trainer()
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always", surefeed.LoaderWarning)
    with_accelerate(surefeed.DataLoader)
assert any("surefeed.install()" in str(each.message) for each in said)
INSTALLED = True
surefeed.install()
assert (with_accelerate(surefeed.DataLoader), with_trainer()) == expected and len(expected[1]) == 6
print("ok")
