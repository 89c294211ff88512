import dataclasses
import time

import pytest
import torch
from support import Calling

from surefeed import DataLoader


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_count_and_name_the_slowest_sample(Loader, cluster, context, workers):
    loader = Loader(Calling(lambda i: time.sleep(0.4 * (i == 5)) or i, 10), batch_size=4, num_workers=workers)
    assert loader.stats().samples == 0
    list(loader)
    stats = loader.stats()
    assert (stats.samples, stats.batches, stats.restarts, stats.skipped_samples) == (10, 3, 0, 0)
    assert stats.slowest_samples[0][0] == "5" and stats.fetch_seconds >= stats.slowest_samples[0][1] >= 0.4
    assert stats.samples_per_second == pytest.approx(10 / stats.seconds) and 0 < stats.wait_fraction <= 1
    assert stats.start_method == ("none" if not workers else "ray" if cluster else "fresh" if context else "fork")
    assert "10 samples in 3 batches" in str(stats)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.samples = 0


@pytest.mark.parametrize("depth", [None, 1, 4])
def test_a_slow_consumer_bounds_what_is_loaded(tmp_path, depth):
    def sample(index):
        (tmp_path / str(index)).touch()
        return torch.zeros(250_000)

    with DataLoader(Calling(sample, 100), num_workers=2, prefetch_factor=depth) as loader:
        for number, _ in zip(range(1, 30), loader):
            time.sleep(0.01)
            assert len(list(tmp_path.iterdir())) <= number + 2 * (depth or 2)
            assert 1e6 <= loader.stats().shared_memory_bytes <= 1.1e6 * (2 * (depth or 2) + 4)
