"""Every use of a private torch name. None is read at import, so a rename breaks only what needs that name."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader, graph_settings

from surefeed._base import system


@functools.cache
def _utils(name: str) -> Any:
    return importlib.import_module(f"torch.utils.data._utils.{name}")


def stock_collate() -> Callable[[Any], Any]:
    return torch.utils.data.default_collate


def stock_collate_of(kind: str) -> Callable[..., Any]:
    """`kind` is "tensor", "numpy_array", "numpy_scalar", "int", "float" or "str"."""
    return getattr(_utils("collate"), f"collate_{kind}_fn")


@functools.cache
def collate_table() -> dict[Any, Any]:
    return _utils("collate").default_collate_fn_map


def collate_with(samples: Any, collate_fn_map: dict[Any, Any]) -> Any:
    return _utils("collate").collate(samples, collate_fn_map=collate_fn_map)


@functools.cache
def profiler_check() -> Callable[[], bool]:
    """Return a function that says whether torch's profiler is running."""
    return getattr(torch.autograd, "_profiler_enabled", bool)


def stock_iterator(loader: Any) -> Any:
    """Return torch's own iterator, whether or not `replace_iterators` has run."""
    if not loader.num_workers:
        return dataloader._SingleProcessDataLoaderIter(loader)
    iterator = object.__new__(dataloader._MultiProcessingDataLoaderIter)
    iterator.__init__(loader)  # type: ignore[misc]
    return iterator


def _needs_stock_iterator(loader: Any) -> bool:
    """Say whether the module of the loader's class has patched torch's iterator, as SpeechBrain's does to resume."""
    init = dataloader._BaseDataLoaderIter.__init__
    patchers = {getattr(each, "__globals__", {}).get("__name__") for each in (init, getattr(init, "__wrapped__", None))}
    patchers.discard(dataloader.__name__)
    return any(kind.__module__ in patchers for kind in type(loader).__mro__)


def replace_iterators(get_iterator: Callable[[Any], Any], on_foreign: Callable[[Any], None]) -> None:
    """`on_foreign` gets each loader that builds one of torch's iterators all the same."""
    base: Any = dataloader._BaseDataLoaderIter
    loaders: Any = torch.utils.data.DataLoader
    stock_init = base.__init__

    @functools.wraps(stock_init)
    def init(iterator: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
        on_foreign(loader)
        stock_init(iterator, loader, *arguments, **keywords)

    base.__init__ = init
    loaders._get_iterator = lambda loader: (stock_iterator if _needs_stock_iterator(loader) else get_iterator)(loader)
    kind: Any = dataloader._MultiProcessingDataLoaderIter

    def new(wanted: type, *arguments: Any, **_: Any) -> Any:
        """Give our iterator to code that builds torch's directly. A subclass of torch's is left alone."""
        is_ours = wanted is kind and system.abilities().passes_descriptors
        return get_iterator(arguments[0]) if is_ours else object.__new__(wanted)

    kind.__new__ = new


def drop_stock_iterator(loader: Any) -> None:
    """Stop persistent workers that torch has started."""
    has_stock = type(getattr(loader, "_iterator", None)) is dataloader._MultiProcessingDataLoaderIter
    if has_stock and not _needs_stock_iterator(loader):
        loader._iterator = None


def kind_of(loader: Any) -> Literal["map", "stream"]:
    return "stream" if loader._dataset_kind == dataloader._DatasetKind.Iterable else "map"


def context_of(loader: Any) -> Any:
    """Return `multiprocessing_context` without the notice that surefeed's loader takes of a read."""
    if not isinstance(loader, dataloader.DataLoader):  # fastai passes a stand-in
        return loader.multiprocessing_context
    return dataloader.DataLoader.multiprocessing_context.fget(loader)  # type: ignore[attr-defined]


def is_batched(loader: Any) -> bool:
    return bool(loader._auto_collation)


def index_sampler(loader: Any) -> Any:
    return loader._index_sampler


def reported_length(loader: Any) -> int | None:
    """Return the length that a stream gave when `len(loader)` was last called."""
    return loader._IterableDataset_len_called


def set_worker_info(
    worker_id: int, num_workers: int, seed: int, dataset: Any, on_read: Callable[[str], None] | None = None
) -> None:
    """`on_read` gets the name of each attribute that anyone reads from it."""
    worker = _utils("worker")
    worker._worker_info = info = worker.WorkerInfo(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)
    if on_read is None:
        return

    def read(info: Any, name: str) -> Any:
        on_read(name)
        return object.__getattribute__(info, name)

    members = {"__getattribute__": read, "__slots__": (), "__module__": worker.__name__}
    object.__setattr__(info, "__class__", type("WorkerInfo", (worker.WorkerInfo,), members))


def set_number_of_workers(num_workers: int) -> None:
    object.__setattr__(_utils("worker")._worker_info, "num_workers", num_workers)


def rank_and_world() -> tuple[int, int]:
    if is_distributed():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def pose_as_rank(rank: int, world_size: int, backend: str) -> None:
    """Make `get_rank` and its kin answer. The group has no backend, so collectives raise."""
    kind: Any = dist.ProcessGroup
    options = [kind.Options(backend="undefined")] if hasattr(kind, "Options") else []  # older versions need them
    group = kind(dist.HashStore(), rank, world_size, *options)
    world = dist.distributed_c10d._world
    world.default_pg = group
    world.pg_map[group] = (backend, None)  # type: ignore[assignment]
    world.pg_names[group] = "0"  # type: ignore[assignment]
    world.pg_group_ranks[group] = {i: i for i in range(world_size)}


def is_pipe(dataset: Any) -> bool:
    return isinstance(dataset, IterDataPipe)


def draw_pipe_seed(dataset: Any, generator: torch.Generator | None) -> int | None:
    """Draw the seed by which every rank and worker shuffles a DataPipe. Other datasets get None."""
    if not isinstance(dataset, IterDataPipe):
        return None
    group = _gloo_group(dist.group.WORLD) if is_distributed() else None
    return int(dataloader._share_dist_seed(generator, group))


@functools.lru_cache(maxsize=1)
def _gloo_group(_world: Any) -> Any:
    return dist.new_group(backend="gloo")


def seed_pipe(dataset: Any, seed: int) -> None:
    graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def shard_pipe(dataset: Any, shards: int, shard: int) -> None:
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):
        graph_settings.apply_sharding(dataset, shards, shard)


def redirect_shared_storages(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Serve the collate functions that ask for shared memory inside a worker."""

    def new_shared(_cls: type, size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
        return allocate(size) if torch.device(device).type == "cpu" else torch.UntypedStorage(size, device=device)

    torch.UntypedStorage._new_shared = classmethod(new_shared)  # type: ignore[assignment]


def storage_identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def shared_storage(fd: int, size: int) -> torch.UntypedStorage:
    """Map a file as torch's own shared memory, so that `share_memory_()` leaves it in place."""
    if os.fstat(fd).st_size < size:
        raise OSError("the shared memory of a tensor has shrunk")
    return torch.UntypedStorage._new_shared_fd_cpu(fd, size)  # type: ignore[attr-defined]


def shared_descriptor(storage: torch.UntypedStorage) -> int | None:
    """Return the descriptor behind a storage that torch has moved to shared memory."""
    try:
        fd = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        return None
    return fd if fd >= 0 and os.fstat(fd).st_size == storage.nbytes() else None


def shared_name(storage: torch.UntypedStorage) -> tuple[Any, ...] | None:
    """Return the arguments for `named_storage`, under the "file_system" sharing strategy."""
    if "/torch_" not in (storage.filename or "") or torch.multiprocessing.get_sharing_strategy() != "file_system":
        return None
    return tuple(storage._share_filename_cpu_())


def named_storage(manager: bytes, handle: bytes, size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_shared_filename_cpu(manager, handle, size)  # type: ignore[return-value]


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values as they are stored, coalesced or not."""
    return tensor._indices(), tensor._values()


def accelerator() -> str | None:
    """Return the kind of device that pinned memory would serve."""
    if hasattr(torch, "accelerator"):
        found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        return found.type if found else None
    return "cuda" if torch.cuda.is_available() else None


def print_options() -> dict[str, Any]:
    return dict(vars(torch._tensor_str.PRINT_OPTS))


def set_deterministic(mode: bool, warn_only: bool) -> None:
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)  # the public way imports the compiler


def has_modes() -> bool:
    """Say whether this thread's calls of torch are intercepted, as after `set_default_device`, or go to a GPU."""
    if torch._C._get_default_device() != "cpu":  # `set_default_tensor_type` installs no mode
        return True
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def has_global_hooks() -> bool:
    """Say whether a hook runs at the call of every `nn.Module`."""
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    """Say whether a call of the module does more than its `forward`."""
    is_compiled = getattr(module, "_compiled_call_impl", None) is not None
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or is_compiled or has_global_hooks())


def writes_to(tensor: torch.Tensor) -> int | None:
    """Return how often the tensor has been changed in place. One that was made in inference mode keeps no count."""
    return None if tensor.is_inference() else tensor._version
