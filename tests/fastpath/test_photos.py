"""The compiled kernels and the decoder against Pillow. CI also runs this file with NUMBA_BOUNDSCHECK=1."""

import io
import os
import platform
import random
import sys
import time

import numpy as np
import pytest
import torch
from exactness import plan_of
from PIL import Image, ImageEnhance
from support import assert_same, run

import surefeed
from surefeed._pictures import library, photo
from surefeed._pictures.photo import Photo

pytestmark = [
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the kernels need x86-64 Linux"
    ),
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning", "ignore::UserWarning"),
]
ROUNDS = int(os.environ.get("PHOTO_ROUNDS", 150))


@pytest.fixture(scope="module", autouse=True)
def found():
    deadline = time.monotonic() + 120
    while not library.get() and "being compiled" in library.summary() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert library.summary() == f". {library.IN_USE}"
    return library.get()


def generated(chance, width, height):
    rng = np.random.default_rng(chance.randrange(1 << 32))
    coarse = Image.fromarray(rng.integers(256, size=(1 + height // 9, 1 + width // 9, 3), dtype="u1"))
    noise = rng.normal(0, chance.choice([0, 9, 99]), (height, width, 3))
    return Image.fromarray(np.clip(np.asarray(coarse.resize((width, height))) + noise, 0, 255).astype("u1"))


def a_size(chance, most=90):
    return tuple(chance.choice([1, 2, 3, chance.randint(1, most), chance.randint(1, most), most]) for _ in "wh")


def a_box(chance, size):
    (left, right), (top, bottom) = (sorted(chance.sample(range(length + 1), 2)) for length in size)
    return left, top, right, bottom


def encoded(chance, picture, **more):
    options = {"quality": chance.choice([20, 75, 98]), "subsampling": chance.randrange(3)}
    options |= chance.choice([{}, {}, {"optimize": True}, {"progressive": True}, {"restart_marker_blocks": 3}])
    picture.convert(chance.choice(["RGB", "RGB", "RGB", "L", "CMYK"])).save(
        file := io.BytesIO(), "JPEG", **options | more
    )
    return file.getvalue()


def test_crops_resizes_and_flips_in_any_order(found):
    chance = random.Random(0)
    for _ in range(4 * ROUNDS):
        picture = generated(chance, *a_size(chance, chance.choice([20, 90, 320])))
        photo, calls = Photo.of_picture(found, picture), []
        for _ in range(chance.randint(1, 4)):
            steps = [("crop", a_box(chance, picture.size)), ("resize", a_size(chance), chance.choice([0, 2, 2, 3, 3]))]
            name, *arguments = call = chance.choice(
                [*steps, *steps, ("transpose", chance.choice([0, 0, 1])), ("crop", (-1, 0, 9, 9))]
            )
            calls.append((picture.size, call))
            picture, photo = getattr(picture, name)(*arguments), getattr(photo, name)(*arguments)
        assert (photo.size, photo.tobytes()) == (picture.size, picture.tobytes()), calls


def test_the_hue_of_every_colour(found):
    for start in range(0, 1 << 24, 1 << 22):
        picture = Image.frombytes("RGB", (2048, 2048), np.arange(start, start + (1 << 22), dtype="u4"), "raw", "RGBX")
        factor, shift = ((-0.5, -127), (-0.01, -2), (0.0, 0), (0.3, 76))[start >> 22]
        assert (
            Photo.of_picture(found, picture).recoloured("hue", factor).tobytes()
            == photo.shifted(picture, shift).tobytes()
        )


def test_brightness_contrast_and_saturation(found):
    chance = random.Random(0)
    enhancers = {
        "brightness": ImageEnhance.Brightness,
        "contrast": ImageEnhance.Contrast,
        "saturation": ImageEnhance.Color,
    }
    for _ in range(ROUNDS):
        picture, name = generated(chance, *a_size(chance)), chance.choice(list(enhancers))
        factor = chance.choice([0.0, 1.0, chance.random(), 1 + 3 * chance.random()])
        expected = enhancers[name](picture).enhance(factor).tobytes()
        assert Photo.of_picture(found, picture).recoloured(name, factor).tobytes() == expected, (name, factor)


def outcome(read, data, box):
    try:
        return read(Image.open(io.BytesIO(data))).crop(box).tobytes()
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_region_of_a_jpeg(found, is_damaged):
    chance, taken = random.Random(1), 0
    for _ in range(5 * ROUNDS):
        size = a_size(chance)
        data, box = bytearray(encoded(chance, generated(chance, *size))), a_box(chance, size)
        for _ in range(chance.randint(1, 3) if is_damaged else 0):
            place = chance.randrange(chance.choice([0, data.find(b"\xff\xda") + 1]), len(data) + 1)
            junk = chance.choice([chance.randbytes(1), chance.randbytes(9), b"\xff" + chance.randbytes(1), b""])
            data[place : chance.choice([place + len(junk)] * 5 + [place + 30, None])] = junk
        if is_damaged and (frame := data.find(b"\xff\xc0")) > 0 and max(data[frame + 5 : frame + 9 : 2], default=0) > 4:
            continue  # a huge picture would take long
        expected = outcome(lambda picture: picture.convert("RGB"), data, box)
        assert outcome(lambda picture: Photo.of_file(found, picture), data, box) == expected, (size, box)
        taken += type(expected) is bytes and type(Photo.of_file(found, Image.open(io.BytesIO(data)))) is Photo
    assert taken > ROUNDS / 2


def test_a_step_that_differs_from_pillow_is_turned_off(found, monkeypatch):
    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda picture, size, *_: resize(picture, size, 0))
    checked = photo.checked(library.Library(found.kernels))
    assert (checked.resizes, checked.recolours) == (False, True) and "Pillow" in checked.remark


def test_a_damaged_cache_is_compiled_again(tmp_path):
    (file := tmp_path / "kernels").write_bytes(b"0\n{}")
    with pytest.raises(FileNotFoundError):
        library.load(file)
    assert not file.exists()


@pytest.mark.long
def test_nobody_waits_for_the_compiler_and_numba_is_never_imported(tmp_path):
    program = """
import sys, time, surefeed
from surefeed._pictures import library
assert library.get() is None and "being compiled" in library.summary()
while not library.get():
    time.sleep(0.1)
print("numba" in sys.modules)
"""
    assert run("-c", program, env={"XDG_CACHE_HOME": str(tmp_path), "NUMBA_BOUNDSCHECK": "0"}) == ("False\n", "")


# With real torchvision.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    chance, root = random.Random(2), tmp_path_factory.mktemp("photos")
    (root / "a").mkdir()
    for number in range(24):
        picture, path = (
            generated(chance, chance.randint(130, 260), chance.randint(130, 260)),
            root / "a" / f"{number}.jpg",
        )
        path.write_bytes(encoded(chance, picture)) if number % 8 else picture.save(path, "PNG")
    return root


def chains():
    transforms, v2 = pytest.importorskip("torchvision.transforms"), pytest.importorskip("torchvision.transforms.v2")
    last = [transforms.ToTensor(), transforms.Normalize([0.4, 0.5, 0.6], [0.2] * 3)]
    for v in (transforms, v2):
        jitter, bicubic = v.ColorJitter(0.4, 0.4, 0.4, 0.1), transforms.InterpolationMode.BICUBIC
        yield v.Compose([v.RandomResizedCrop(140), v.RandomHorizontalFlip(), *last])
        yield v.Compose([v.Resize(150, bicubic), v.CenterCrop(131), v2.ToImage(), v2.ToDtype(torch.half, True)])
        yield v.Compose(
            [v.RandomCrop(129), v.RandomApply([jitter]), v.RandomGrayscale(), v.RandomHorizontalFlip(), *last]
        )
        yield v.Compose([v.Resize((135, 140)), v.RandomRotation(9), jitter, v.RandAugment(), *last, v.RandomErasing()])
        blur, erasing = v.RandomApply([v.GaussianBlur(5), jitter]), v.RandomErasing(value="random", inplace=True)
        yield v.Compose([v.RandomResizedCrop(130), v.RandomGrayscale(0.5), blur, *last, erasing, v.RandomErasing()])
        pads = [v.Pad(3), v.RandomCrop(132, 5, padding_mode="reflect"), v.RandomVerticalFlip(), v.CenterCrop(140)]
        yield v.Compose([v.Resize(140), *pads, v.Grayscale(3), v.PILToTensor()])
    yield pytest.importorskip("timm.data").create_transform(130, is_training=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_folder_of_photographs(folder, workers):
    datasets = pytest.importorskip("torchvision.datasets")
    for chain in chains():
        options = {"sampler": range(24 if workers else 144), "shuffle": False, "batch_size": 6, "num_workers": workers}
        summary = plan_of(
            lambda chain=chain: torch.utils.data.Subset(datasets.ImageFolder(folder, chain), [*range(24)] * 30),
            **options,
        )
        assert summary.startswith("a plan") and library.IN_USE in summary, summary


def test_code_with_no_plan_gets_the_kernels_and_only_ordinary_pictures(folder):
    datasets, transforms, seen = (
        pytest.importorskip("torchvision.datasets"),
        pytest.importorskip("torchvision.transforms"),
        set(),
    )
    first = transforms.Compose(
        [transforms.Resize(200), lambda picture: seen.add(type(picture)) or picture, transforms.Resize(190)]
    )
    for chain in chains():
        views = lambda picture, chain=chain: [chain(first(picture)), random.random()]
        summary = plan_of(lambda views=views: datasets.ImageFolder(folder, views), batch_size=6)
        assert "own code runs" in summary and library.IN_USE in summary
    assert seen == {Image.Image}


def test_a_file_that_is_cut_below_the_crop_raises(folder, tmp_path):
    datasets, transforms = pytest.importorskip("torchvision.datasets"), pytest.importorskip("torchvision.transforms")
    dataset = datasets.ImageFolder(folder, transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()]))
    generated(random.Random(0), 200, 200).save(bad := tmp_path / "bad.jpg")
    bad.write_bytes(bad.read_bytes()[:-60])
    dataset.samples[21] = (str(bad), 0)
    with pytest.raises(OSError, match=r"(?s)truncated.*sample 21"):
        list(surefeed.DataLoader(dataset, 8, num_workers=1))


def test_a_few_large_photographs_get_a_plan_with_no_workers(tmp_path):
    Image.frombytes("RGB", (1500, 1500), random.Random(0).randbytes(3 * 1500**2)).save(path := tmp_path / "large.jpg")

    class Large:
        paths = [str(path)] * 12

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            return np.array(Image.open(self.paths[index]).resize((8, 8)))

    loader = surefeed.DataLoader(Large(), 4)
    assert_same(list(loader), list(torch.utils.data.DataLoader(Large(), 4)))
    assert loader.stats().plan.startswith("a plan")
