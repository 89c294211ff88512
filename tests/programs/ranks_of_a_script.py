"""Under `surefeed run`, with no mention of it: the ranks that the script starts load on it too."""

import sys

import torch


def report(rank):
    batches = iter(torch.utils.data.DataLoader(range(3), batch_size=3, num_workers=1))
    sys.stdout.write(f"{rank} {type(batches).__module__.partition('.')[0]} {next(batches).tolist()}\n")


if __name__ == "__main__" and sys.argv[1] == "spawn":
    torch.multiprocessing.spawn(report, nprocs=2)
elif __name__ == "__main__":
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    report(fabric.global_rank)
    fabric.barrier()
