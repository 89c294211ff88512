"""Datasets as public repositories write them, each with a loop that makes whole batches by hand where there is one."""

import itertools
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torchvision import datasets, transforms
from torchvision.transforms import functional

from . import recipe_datasets
from .recipe_datasets import MEAN, STD, Recipe

_random = np.random.default_rng(0)
_FLOATS = (transforms.ToTensor(), transforms.Normalize(MEAN, STD))
_PICTURES = {"epochs": 4, "workers": 2}


class _Rows:
    """A dataset whose constructor only keeps what it is given."""

    def __init__(self, length: int, **attributes: Any) -> None:
        vars(self).update(attributes, length=length)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError


def file_names(folder: Path) -> Recipe:
    class Birds(_Rows):
        def __getitem__(self, index):
            row = self.frame.iloc[index]
            picture = Image.open(self.root / f"{row['id']}.jpg").convert("RGB")
            return {"image": self.transform(picture), "label": torch.tensor(self.classes[row["name"]]), "id": row["id"]}

    frame = pandas.DataFrame({"id": map(str, range(640)), "name": ["crow", "wren"] * 320})
    steps = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *_FLOATS])
    data = Birds(640, frame=frame, root=folder / "photographs/class", classes={"crow": 0, "wren": 1}, transform=steps)
    return Recipe(data, 32, None, **_PICTURES)


def subclass(folder: Path) -> Recipe:
    class Numbered(datasets.CIFAR10):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    tidy = recipe_datasets.cifar(folder)
    tidy.dataset.__class__ = Numbered
    return tidy


def opencv(folder: Path) -> Recipe:
    import cv2

    class ByHand(_Rows):
        def __getitem__(self, index):
            pixels = cv2.imread(f"{folder}/photographs/class/{index}.jpg")
            pixels = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), (256, 256))
            top, left = np.random.randint(33, size=2)
            pixels = pixels[top : top + 224, left : left + 224, :]
            if random.random() < 0.5:
                pixels = pixels[:, ::-1]
            return torch.from_numpy(((pixels.astype("f4") / 255 - self.mean) / self.std).transpose(2, 0, 1)), index

    return Recipe(ByHand(512, mean=np.float32(MEAN), std=np.float32(STD)), 32, None, **_PICTURES)


def segmentation(folder: Path) -> Recipe:
    class Scenes(_Rows):
        def __getitem__(self, index):
            pair = Image.open(f"{folder}/photographs/class/{index}.jpg").convert("RGB"), Image.open(folder / "mask.png")
            place = transforms.RandomCrop.get_params(pair[0], (256, 256))
            picture, mask = (functional.crop(each, *place) for each in pair)
            if random.random() < 0.5:
                picture, mask = functional.hflip(picture), functional.hflip(mask)
            return functional.normalize(functional.to_tensor(picture), MEAN, STD), torch.tensor(np.array(mask)).long()

    return Recipe(Scenes(512), 8, None, **_PICTURES)


def augmentation(folder: Path) -> Recipe:
    steps = [transforms.RandomResizedCrop(224, (0.6, 1)), transforms.RandomHorizontalFlip()]
    steps += [transforms.RandomRotation(15), transforms.ColorJitter(0.2, 0.2, 0.2, 0.1), *_FLOATS]
    data = datasets.ImageFolder(folder / "photographs", transforms.Compose([*steps, transforms.RandomErasing(0.25)]))
    return Recipe(data, 32, None, epochs=3, workers=2)


def detection(folder: Path) -> Recipe:
    class Objects(_Rows):
        def __getitem__(self, index):
            found = self.frame[self.frame["picture"] == index]
            boxes = torch.tensor(found[["x", "y", "w", "h"]].values, dtype=torch.float32)
            boxes[:, 2:] += boxes[:, :2]
            picture = Image.open(f"{folder}/photographs/class/{index}.jpg").convert("RGB")
            return functional.to_tensor(picture), {"boxes": boxes, "crowd": torch.zeros(len(boxes), dtype=torch.long)}

    frame = pandas.DataFrame(_random.uniform(10, 160, (3584, 4)), columns=list("xywh"))
    data = Objects(512, frame=frame.assign(picture=np.arange(3584) % 512))
    return Recipe(data, 4, None, **_PICTURES, collate_fn=lambda batch: tuple(zip(*batch)))


def token_lists(_: Path) -> Recipe:
    class Sentences(_Rows):
        def __getitem__(self, index):
            return torch.tensor(self.lists[index], dtype=torch.long), self.labels[index]

    def pad(batch):
        tokens, labels = zip(*batch)
        return (
            pad_sequence(tokens, batch_first=True),
            torch.tensor([len(each) for each in tokens]),
            torch.tensor(labels),
        )

    def by_hand(indices):
        chosen = [lists[index] for index in indices.tolist()]
        lengths = np.fromiter(map(len, chosen), int)
        batch = np.zeros((len(chosen), lengths.max()), int)
        batch[np.arange(lengths.max()) < lengths[:, None]] = np.fromiter(itertools.chain(*chosen), int)
        return torch.from_numpy(batch), torch.from_numpy(lengths), indices % 2

    lists = [_random.integers(20_000, size=size).tolist() for size in _random.integers(5, 100, 25_000)]
    return Recipe(Sentences(25_000, lists=lists, labels=[0, 1] * 12_500), 64, by_hand, epochs=3, collate_fn=pad)


def _texts_and_tokenizer() -> tuple[list[str], Any]:
    import tokenizers
    import transformers

    words = ["".join(_random.choice(list("etaoinshrdlu"), size)) for size in _random.integers(2, 9, 5000)]
    texts = [" ".join(words[n] for n in _random.integers(5000, size=size)) for size in _random.integers(10, 110, 3000)]
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(["[PAD]", "[UNK]", *words]))}
    model = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    model.normalizer = tokenizers.normalizers.BertNormalizer()
    model.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return texts, transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")


def tokenizing(_: Path) -> Recipe:
    class Reviews(_Rows):
        def __getitem__(self, index):
            text = str(self.texts[index])
            found = self.tokenizer(text, max_length=128, padding="max_length", truncation=True, return_tensors="pt")
            return {"text": text, "ids": found["input_ids"].flatten(), "mask": found["attention_mask"].flatten()}

    def by_hand(indices):
        chosen = [texts[index] for index in indices.tolist()]
        return tokenizer(chosen, max_length=128, padding="max_length", truncation=True, return_tensors="np")

    texts, tokenizer = _texts_and_tokenizer()
    return Recipe(Reviews(3000, texts=np.array(texts, object), tokenizer=tokenizer), 16, by_hand)


def arrow(_: Path) -> Recipe:
    import datasets as hugging_face

    ids = _random.integers(30_000, size=(6000, 128), dtype="i4")
    fields = {"input_ids": ids, "types": (ids * 0).astype("i1"), "mask": (ids > 0).astype("i1"), "labels": ids[:, 0]}
    parts = [{name: field[start : start + 1000] for name, field in fields.items()} for start in range(0, 6000, 1000)]
    table = hugging_face.concatenate_datasets([*map(hugging_face.Dataset.from_dict, parts)]).with_format("torch")

    def by_hand(indices):
        return {name: torch.from_numpy(field[indices.numpy()].astype(int)) for name, field in fields.items()}

    return Recipe(table, 16, by_hand, epochs=4)


def windows(_: Path) -> Recipe:
    class Forecast(_Rows):
        def __getitem__(self, index):
            past, future = self.series[index : index + 96], self.series[index + 96 : index + 120]
            mean, deviation = past.mean(axis=0), past.std(axis=0) + 1e-5
            return torch.FloatTensor((past - mean) / deviation), torch.FloatTensor((future - mean) / deviation)

    def by_hand(indices):
        both = series[indices.numpy() + np.arange(120)[:, None]]
        both = torch.from_numpy((both - both[:96].mean(0)) / (both[:96].std(0) + 1e-5)).float().transpose(0, 1)
        return both[:, :96].contiguous(), both[:, 96:].contiguous()

    series = _random.normal(size=(26_000, 7)).cumsum(0)
    return Recipe(Forecast(25_856, series=series), 32, by_hand)


def tabular(_: Path) -> Recipe:
    class Houses(_Rows):
        def __getitem__(self, index):
            row = self.frame.loc[index]
            kinds, sizes = row[self.kinds].values.astype(np.int64), row[self.sizes].values.astype(np.float32)
            return torch.tensor(kinds), torch.tensor(sizes), torch.tensor(np.log1p(row["price"]), dtype=torch.float32)

    def by_hand(indices):
        rows = torch.from_numpy(values[indices.numpy()])
        return rows[:, :6].long(), rows[:, 6:18].float(), rows[:, 18].log1p().float()

    kinds, sizes = [f"kind {number}" for number in range(6)], [f"size {number}" for number in range(12)]
    columns = {name: _random.integers(30, size=3000) for name in kinds}
    frame = pandas.DataFrame(columns | {name: _random.random(3000) for name in (*sizes, "price")})
    values = frame.to_numpy()
    return Recipe(Houses(3000, frame=frame, kinds=kinds, sizes=sizes), 128, by_hand)


def sample_files(folder: Path) -> Recipe:
    class Spectrograms(_Rows):
        def __getitem__(self, index):
            frames = np.load(os.path.join(folder, f"{index % 100}.npy"))
            spare = frames.shape[1] - 200
            start = np.random.randint(spare) if spare > 0 else 0
            return torch.tensor(np.pad(frames[:, start : start + 200], ((0, 0), (0, max(0, -spare)))))[None], index

    return Recipe(Spectrograms(2000), 32, None, epochs=3, workers=2)


_OF_PICTURES = (file_names, subclass, opencv, segmentation, augmentation, detection)
RECIPES = {
    each.__name__: each for each in (*_OF_PICTURES, token_lists, tokenizing, arrow, windows, tabular, sample_files)
}


def write_files(folder: Path) -> None:
    recipe_datasets.write_files(folder, photographs=640)
    Image.fromarray(_random.integers(4, size=(12, 16), dtype="u1")).resize((500, 375), 0).save(folder / "mask.png")
    for number in range(100):
        np.save(folder / f"{number}.npy", _random.standard_normal((80, _random.integers(120, 500)), "f4"))
