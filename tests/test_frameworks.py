import warnings

import pytest
import torch
from support import PROGRAMS, flat, run, run_apart, write

from surefeed import DataLoader, LoaderWarning

pytestmark = pytest.mark.long


def test_on_two_ranks(tmp_path):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1".split()
    assert "Traceback" not in run_apart(*launcher, PROGRAMS / "frameworks_on_two_ranks.py", tmp_path)[1]


@pytest.mark.parametrize(("length", "size", "first"), [(48, 6, 12), (48, 8, 8), (50, 4, 0)])
def test_a_frameworks_checkpoint_never_stops_a_changed_program(tmp_path, length, size, first):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    batches = iter(accelerator.prepare(DataLoader(range(48), 4, seed=0)))
    assert flat(next(batches) for _ in range(3)) == list(range(12))
    accelerator.save_state(tmp_path)
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(length), size, seed=0))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", LoaderWarning)
        accelerator.load_state(tmp_path)
    assert flat(loader) == list(range(first, length))
    assert [f"{12 - first} samples are seen again" in str(each.message) for each in said] == [True] * (first < 12)


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore::FutureWarning")
def test_lightning_cycles_a_short_loader_in_new_orders():
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def training_step(self, batch, _):
            seen.append(tuple(batch[1].tolist()))

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    loaders = [DataLoader(range(size), 16, shuffle=True, seed=0) for size in (48, 16)]
    lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet).fit(Model(), loaders)
    assert len(set(seen)) == len(seen) == 9


def test_the_doctor_lets_lightnings_sanity_check_pass(tmp_path):
    script = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def training_step(self, batch, _):
                print("a step was taken")
            def validation_step(self, batch, _):
                pass
            def configure_optimizers(self):
                return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        validation, training = (torch.utils.data.DataLoader(range(64), size) for size in (3, 5))
        lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False).fit(Model(), training, validation)
    """
    out, _ = run("-m", "surefeed", "doctor", write(tmp_path / "train.py", script), cwd=tmp_path)
    assert "batch_size=5" in out and "a step was taken" not in out
