"""Plans of pictures, against real torchvision and timm."""

import random

import cuda_model
import numpy as np
import pytest
import torch
from exactness import SIZE, described, is_planned, plan_of
from PIL import Image

import surefeed
from surefeed._base import cuda

torchvision = pytest.importorskip("torchvision")
v1, v2, datasets = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2"), torchvision.datasets
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=(SIZE, *shape), dtype="u1")


def stock(kind, transform):
    """The constructors check their files' sums, so they are left out."""
    dataset = kind.__new__(kind)
    shape = {datasets.MNIST: (10, 12), datasets.SVHN: (3, 10, 12)}.get(kind, (10, 12, 3))
    dataset.data = torch.from_numpy(pixels(*shape)) if kind is datasets.MNIST else pixels(*shape)
    dataset.targets = dataset.labels = torch.arange(SIZE) if kind is datasets.MNIST else list(range(SIZE))
    dataset.transform, dataset.target_transform = transform, None
    return dataset


def usual(*more):
    steps = [v1.RandomCrop(8, padding=2), v1.RandomHorizontalFlip(), *more, v1.ToTensor(), v1.Normalize(MEAN, STD)]
    return v1.Compose(steps)


def random_chain(chance, channels):
    version = chance.choice([v1, v2])
    padding = chance.choice([1, (1, 2), [2], (0, 1, 2, 3)])
    how = {"fill": chance.choice([0, 9]), "padding_mode": chance.choice(["constant", "reflect", "edge", "symmetric"])}
    geometry = [
        version.RandomCrop(chance.choice([7, (10, 9), (10, 12), 11]), chance.choice([None, padding]), **how),
        version.RandomCrop(11, pad_if_needed=True),
        version.Pad(padding, **how),
        version.CenterCrop(chance.choice([5, (8, 7), 13])),
        version.RandomHorizontalFlip(chance.choice([0.5, 0.3, 1])),
        version.RandomVerticalFlip(),
        chance.choice([version.Resize(9), version.RandomResizedCrop(6), version.RandomRotation(20)]),
    ]
    normalize = version.Normalize(MEAN[:channels], STD[:channels], inplace=chance.random() < 0.3)
    dtype = chance.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    by_value = chance.choice(
        [
            [v1.ToTensor()],
            [v1.ToTensor(), normalize],
            [version.PILToTensor()],
            [version.PILToTensor(), version.ConvertImageDtype(dtype), normalize],
            [v2.ToImage(), v2.ToDtype(dtype, scale=True), normalize],
            [v2.ToImage(), v2.ToDtype(dtype), v2.ToPureTensor()],
        ]
    )
    steps = list(by_value)
    for step in chance.sample(geometry, chance.randrange(4)):
        steps.insert(0 if chance.random() < 0.7 else chance.randrange(len(steps) + 1), step)
    if chance.random() < 0.15:
        steps.insert(chance.randrange(len(steps) + 1), version.Lambda(lambda picture: (torch.rand(1), picture)[1]))
    return version.Compose(steps)


@pytest.mark.parametrize("seed", range(6))
def test_generated_chains(seed):
    chance, planned = random.Random(seed), 0
    for _ in range(12):
        kind = chance.choice([datasets.MNIST, datasets.CIFAR10, datasets.SVHN])
        chain = random_chain(chance, 1 if kind is datasets.MNIST else 3)
        workers = chance.choice([0, 0, 1])
        planned += is_planned(lambda kind=kind, chain=chain: stock(kind, chain), num_workers=workers)
    assert planned >= 3


class Own:
    def __init__(self, array, transform, views=1):
        self.array, self.transform, self.views = array, transform, views

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return [self.transform(self.array[index]) for _ in range(self.views)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Own(pixels(10, 12, 3), v1.Compose([v1.ToPILImage(), usual()]), views=2),
        lambda: Own(pixels(10, 12), v1.ToTensor()),
        lambda: Own(torch.from_numpy(pixels(3, 9, 9)), v2.Compose([v2.RandomCrop(7), v2.ToDtype(torch.float, True)])),
        lambda: stock(datasets.CIFAR10, usual()) + stock(datasets.SVHN, usual()),
        lambda: stock(datasets.CIFAR10, usual(v1.ColorJitter(0.3))) + stock(datasets.SVHN, usual(v1.ColorJitter(0.1))),
    ],
)
def test_other_sources(make):
    assert is_planned(make)


def test_timm():
    timm = pytest.importorskip("timm.data")
    for options in ({"is_training": True}, {"is_training": False}, {"is_training": True, "use_prefetcher": True}):
        assert is_planned(lambda options=options: stock(datasets.CIFAR10, timm.create_transform(8, **options)))


def every_transform(version):
    arguments = {
        **dict.fromkeys(
            "Resize CenterCrop RandomCrop RandomResizedCrop Pad GaussianBlur RandomPosterize".split(), (3,)
        ),
        **dict.fromkeys("RandomRotation RandomAffine RandomSolarize RandomAdjustSharpness".split(), (20,)),
        "ElasticTransform": (9.0, 1.0),
        "ColorJitter": (0.3, 0.3, 0.3, 0.1),
        "RandomApply": ([version.ColorJitter(0.4)],),
        "RandomChoice": ([version.RandomInvert(), version.RandomEqualize()],),
        "RandomOrder": ([version.RandomInvert(), version.RandomAutocontrast()],),
    }
    names = "AugMix AutoAugment Grayscale RandAugment RandomGrayscale RandomPerspective"
    return [getattr(version, name)(*arguments.get(name, ())) for name in (*arguments, *names.split())]


@pytest.mark.parametrize("version", [v1, v2])
def test_every_transform_of_pictures_is_planned(version):
    for step in every_transform(version):
        steps = [step, v1.ToTensor(), version.RandomErasing(inplace=True), version.Lambda(lambda tensor: tensor * 2)]
        assert is_planned(
            lambda steps=steps: stock(datasets.CIFAR10, v1.Compose(steps)), sampler=range(130), shuffle=False
        )


def test_flips_under_another_default_dtype():
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert is_planned(lambda: stock(datasets.CIFAR10, v1.Compose([v1.RandomHorizontalFlip(), v1.PILToTensor()])))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_batch_keeps_the_return_type():
    steps = v2.Compose([v2.Resize(8), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    with torchvision.tv_tensors.set_return_type("TVTensor"):
        plan_of(lambda: stock(datasets.CIFAR10, steps))


def test_a_patch_from_another_library_runs(monkeypatch):
    home = {"__name__": "scipy", "to_tensor": v1.functional.to_tensor}
    exec(
        compile("def call(self, x): return to_tensor(x).flip(1)", "/usr/lib/python3/dist-packages/kit.py", "exec"), home
    )
    monkeypatch.setattr(v1.ToTensor, "__call__", home["call"])
    assert not is_planned(lambda: stock(datasets.CIFAR10, usual()))


def test_a_subclass_with_two_views_and_a_file_of_its_own(folder):
    class Views(datasets.ImageFolder):
        def __getitem__(self, index):
            first, label = super().__getitem__(index)
            with Image.open(self.samples[index][0]) as file:
                picture = file.convert("RGB")
            return first, self.transform(picture), picture.size, f"{label:03d}"

    assert is_planned(lambda: Views(folder, usual()), num_workers=1, batch_size=8)


def test_an_unknown_step_leaves_the_table_to_the_rest():
    call = v1.Compose.__call__
    summary = plan_of(lambda: stock(datasets.CIFAR10, usual(lambda picture: picture.rotate(random.random() * 90))))
    assert "it calls random. One table stands for ToTensor, Normalize" in summary
    assert v1.Compose.__call__ is call


class Darker(v1.Normalize):
    def forward(self, tensor):
        return super().forward(tensor) - tensor.mean()


def hooked():
    transform = usual()
    transform.transforms[-1].register_forward_hook(lambda *given: given[-1] - given[-1].mean())
    return transform


@pytest.mark.parametrize("transform", [hooked, lambda: v1.Compose([v1.ToTensor(), Darker(MEAN, STD)])])
def test_a_hook_or_a_subclass_runs(transform):
    assert not is_planned(lambda: stock(datasets.CIFAR10, transform()))


def test_a_patch_runs(monkeypatch):
    monkeypatch.setattr(v1.functional, "hflip", v1.functional.vflip)
    monkeypatch.setattr(v1.functional, "normalize", lambda tensor, *_: tensor - tensor.mean())
    assert not is_planned(lambda: stock(datasets.CIFAR10, usual()))


@pytest.mark.parametrize("more", [(), (lambda picture: picture,)])
def test_a_changed_transform_shows_in_the_next_batch(more):
    def change(dataset, step):
        steps = dataset.transform.transforms
        steps[1].p, steps[-1].mean = step / 9, [step / 9] * 3
        if step == 5:
            del steps[1]

    plan_of(lambda: stock(datasets.CIFAR10, usual(*more)), between=change)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    (root / "a").mkdir()
    for index, array in enumerate(pixels(20, 24, 3)[:96]):
        picture = Image.fromarray(array[: 14 + index % 7]).convert(["RGB", "L", "P"][index % 3])
        picture.save(root / "a" / f"{index:02}.{'png' if index % 3 == 2 else 'jpg'}")
    return root


@pytest.mark.parametrize("caches", [False, True])
def test_image_folder(folder, caches):
    def make():
        read = datasets.folder.default_loader
        read = surefeed.cached(read, max_bytes=1 << 20) if caches else read
        return datasets.ImageFolder(folder, usual(v1.RandomResizedCrop(9)), loader=read)

    assert "RandomResizedCrop" in plan_of(make, num_workers=2, batch_size=8)


def test_a_truncated_file_is_raised_or_skipped_as_without_a_plan(folder, tmp_path):
    dataset, bad = datasets.ImageFolder(folder, usual()), tmp_path / "bad.jpg"
    bad.write_bytes((folder / "a" / "00.jpg").read_bytes()[:-60])
    dataset.samples[21] = (str(bad), 0)
    with pytest.raises(OSError, match=r"(?s)truncated.*sample 21.*bad\.jpg"):
        list(surefeed.DataLoader(dataset, 8, num_workers=1))
    options = {"num_workers": 1, "seed": 0, "max_skipped_samples": 1}
    ours, theirs = (described(list(surefeed.DataLoader(dataset, 8, optimize=on, **options))) for on in (True, False))
    assert ours == theirs


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("kind", ["model", pytest.param("real", marks=needs_gpu)])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"device": "cuda:0"}, {"pin_memory": True}])
def test_bytes_travel_and_floats_arrive(monkeypatch, folder, kind, workers, options):
    gpu = cuda_model.Real() if kind == "real" else cuda_model.Model(0)
    if kind == "model":
        monkeypatch.setattr(cuda, "runtime", gpu)

    def load(**more):
        dataset = datasets.ImageFolder(folder, usual(v1.Resize(96)))
        loader = surefeed.DataLoader(dataset, 16, num_workers=workers, persistent_workers=workers > 0, seed=0, **more)
        with loader:
            batches, sizes = zip(*((batch, loader.stats().shared_memory_bytes) for batch, _ in loader))
            return list(batches), max(sizes)

    (ours, size), (theirs, full_size) = load(**options), load(optimize=False)
    assert "device" in options or all(map(gpu.is_pinned, ours))
    assert described([gpu.read_later(each)() if "device" in options else each for each in ours]) == described(theirs)
    assert size <= full_size / 2 and not gpu.faults
