"""What limits a loop, by how much, and the one change that would help most. No I/O happens here.

`benchmarks/verdicts.py` follows each piece of advice, and shows the loop faster. No other advice is given.
"""

import dataclasses
import math
from typing import NamedTuple

_NEGLIGIBLE = 0.1  # of the loop's time
_WORTH_A_WORKER_SECONDS = 0.0004  # for a batch; a cheaper one takes longer to send than to make
_POOL_SHARE = 0.2  # of the samples' time, which other threads must have used
_WORTH_A_CACHE_SECONDS = 0.0002  # for a sample


@dataclasses.dataclass(frozen=True)
class Figures:
    """Counts and seconds over some time. Each has the meaning of the `Stats` field of the same name."""

    samples: int = 0
    batches: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0
    sampler_seconds: float = 0.0
    start_seconds: float = 0.0
    fetch_seconds: float = 0.0
    blocked_seconds: float = 0.0
    collate_seconds: float = 0.0
    send_seconds: float = 0.0
    copy_seconds: float = 0.0
    pool_seconds: float = 0.0

    def since(self, earlier: "Figures") -> "Figures":
        return Figures(*(now - then for now, then in zip(vars(self).values(), vars(earlier).values())))

    @property
    def samples_per_second(self) -> float:
        return self.samples / (self.seconds or math.inf)

    @property
    def wait_fraction(self) -> float:
        return min(self.wait_seconds / (self.seconds or math.inf), 1.0)


class Setup(NamedTuple):
    workers: int = 0
    cores: int = 1
    concurrency: int = 1
    is_persistent: bool = False
    has_one_reader: bool = False
    has_own_collation: bool = False
    has_cache: bool = False


class Verdict(NamedTuple):
    limit: str  # such as "model", "sampler", "collation" or "cpu"; "" before any batch
    text: str


def _of_the_samples(figures: Figures, setup: Setup) -> tuple[str, str, str]:
    """Return the limit, its cause in words, and any advice, where the loop waits for batches to be made."""
    each, computing = 1000 / max(figures.samples, 1), figures.fetch_seconds - figures.blocked_seconds
    joining = figures.collate_seconds + figures.send_seconds
    more_workers = f"Set num_workers={setup.cores}" if max(setup.workers, 1) < setup.cores else ""
    if setup.has_one_reader:
        advice = "Have __iter__ take its share by get_worker_info(), or use surefeed.ShardStream"
        return "reader", "the stream's single reader", advice
    if figures.fetch_seconds + figures.collate_seconds < _WORTH_A_WORKER_SECONDS * figures.batches:
        cause = f"the number of batches, at {1000 * figures.wait_seconds / figures.batches:.3g} ms each"
        return "batches", cause, "Set num_workers=0, as these are cheaper to make than to send" if setup.workers else ""
    if joining > figures.fetch_seconds:
        cheaper = "Make collate_fn cheaper" if setup.has_own_collation else "Have each sample hold fewer arrays"
        return "collation", f"collation, at {joining * each:.3g} ms a sample", more_workers or cheaper
    has_pools = figures.pool_seconds > _POOL_SHARE * figures.fetch_seconds and setup.concurrency == 1
    if has_pools and 2 * setup.workers > setup.cores > 1 and figures.pool_seconds > figures.blocked_seconds / 2:
        cause = "a pool of threads in each worker, such as BLAS has, as the pools take each other's cores"
        return "threads", cause, "Start Python with OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1"
    if figures.blocked_seconds > computing or setup.concurrency > 1:
        cause = f"the samples' waiting, at {(figures.blocked_seconds or figures.fetch_seconds) * each:.3g} ms each"
        advice = f"Set concurrency={8 * setup.concurrency} if the dataset is thread-safe"
        return "waiting", cause, advice if setup.concurrency == 1 else more_workers
    is_worth_a_cache = computing > _WORTH_A_CACHE_SECONDS * figures.samples and not setup.has_cache
    advice = "Every core is in use, so keep what each epoch repeats with surefeed.cached" if is_worth_a_cache else ""
    return "cpu", f"the samples' CPU time, at {computing * each:.3g} ms each", more_workers or advice


def judge(figures: Figures, setup: Setup) -> Verdict:
    if not figures.batches:
        return Verdict("", "No batch has been handed out yet.")
    if figures.wait_fraction < _NEGLIGIBLE:
        share = f"{figures.wait_fraction:.0%}"
        return Verdict(
            "model", f"The loader is not the limit: the loop waits {share} of its time, and the model takes the rest."
        )
    own = {"sampler": figures.sampler_seconds, "start": figures.start_seconds, "copy": figures.copy_seconds}
    own["samples"] = figures.wait_seconds - sum(own.values())
    limit = max(own, key=own.__getitem__)
    seconds = own[limit]
    if limit == "sampler":
        cause = f"the sampler, at {1000 * seconds / max(figures.samples, 1):.3g} ms an index"
        advice = "It runs in the training process, so no worker helps: compute its indices in bulk, or in advance"
    elif limit == "start":
        cause = f"starting {'workers' if setup.workers else 'the epoch'}, at {seconds:.3g} s"
        can_keep = setup.workers and not setup.is_persistent
        advice = "Set persistent_workers=True" if can_keep else ""
    elif limit == "copy":
        cause = f"the copy to the device, at {1000 * seconds / figures.batches:.3g} ms a batch"
        advice = ""
    else:
        limit, cause, advice = _of_the_samples(figures, setup)
    text = f"The limit is {cause}, which costs {min(seconds / figures.seconds, 1):.0%} of the loop's time."
    return Verdict(limit, f"{text} {advice}." if advice else text)
