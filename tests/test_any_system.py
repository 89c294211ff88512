"""These need no fixture and no helper, so that they run on macOS and Windows too."""

import itertools

import pytest
import torch

import surefeed


def rows():
    return torch.utils.data.TensorDataset(torch.arange(600.0).view(-1, 1), torch.arange(600))


@pytest.mark.filterwarnings("ignore::surefeed.FallbackWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_the_batches_are_torchs(workers):
    found = []
    for kind in (surefeed.DataLoader, torch.utils.data.DataLoader):
        torch.manual_seed(0)
        found.append([labels.tolist() for _, labels in kind(rows(), 64, shuffle=True, num_workers=workers)])
    assert found[0] == found[1]


def test_a_resume_goes_on_at_the_next_batch():
    first, second = (surefeed.DataLoader(rows(), 64, shuffle=True, seed=0) for _ in range(2))
    seen = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert sorted(torch.cat([labels for _, labels in (*seen, *second)]).tolist()) == list(range(600))
