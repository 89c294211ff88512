"""Accelerate: `prepare()` rebuilds a loader, and shards its sampler."""

from surefeed._base.callers import frames_in
from surefeed._base.integrations import Integration


class Support(Integration):
    def rebuilds_loader(self, caller: str) -> str | None:
        return "Accelerate's prepare()" if caller == "accelerate.data_loader" else None

    def refuse_second_sharding(self) -> None:
        for frame in frames_in("accelerate.data_loader"):
            owner = frame.f_locals.get("self")
            shards = getattr(owner, "num_processes", 1) if type(owner).__name__ == "BatchSamplerShard" else 1
            if shards > 1 or type(owner).__name__ == "DataLoaderDispatcher":
                raise RuntimeError(
                    "Accelerate is sharding a ChunkSampler that already gives each rank its own chunks, so "
                    "most samples would never be seen. Leave this loader out of prepare() and pass it "
                    "device=accelerator.device, or build the sampler with num_replicas=1."
                )
