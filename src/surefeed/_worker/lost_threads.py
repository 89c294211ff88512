"""The threads that a fork does not copy, and which faults their loss can explain."""

import os
import re
import sys
import threading
import traceback
import types
from typing import NamedTuple

from surefeed._base import system
from surefeed._base.collector import collector_paused
from surefeed._introspection import origins
from surefeed._pickling.failures import summarize

# Packages and names of threads that serve no sample: progress bars, loggers, notebooks, collectives, servers.
_BYSTANDERS = frozenset(
    "tqdm rich tensorboard tensorboardx wandb mlflow logging ipykernel ipython zmq zmqbg debugpy pydevd execnet "
    "pytest surefeed socketserver queuefeederthread pt gloo nccl cuda jemalloc torch".split()
)
_SAYS_IT_WAS_FORKED = re.compile(
    r"(?<![/\\])\b(fork[- ]?(un)?safe\w*|forked|forking|(after|across|before|os\.)( an?| the)? ?forks?|fork\(\)"
    r"|(different|another|child|parent|original) (process|pid))(?![\w/\\])",
    re.I,
)
_NAMES_CUDA = re.compile(r"\b(cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|nvjpeg|nvrtc)(?![/\\])", re.I)


def frames_of_other_threads() -> list[tuple[threading.Thread, list[types.FrameType]]]:
    """Return each other thread with its frames, innermost first."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    with collector_paused():
        tops = sys._current_frames()
        del tops[threading.get_ident()]  # this frame would refer to itself, and keep all its callers' values alive
        running = [(thread, tops[thread.ident]) for thread in others if thread.ident in tops]
        return [(thread, [frame for frame, _ in traceback.walk_stack(top)]) for thread, top in running]


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0].lower()


def _first_word(name: str) -> str:
    return re.split(r"[^a-z]", name.lower(), maxsplit=1)[0]


class LostThreads(NamedTuple):
    """What ran in the training process, beside the thread that forked."""

    libraries: frozenset[str] = frozenset()  # that had a thread, by their code on its stack or by its name
    named: int = 0  # threads that are no known bystanders
    unnamed: int = 0  # those of compiled code that say nothing about themselves, such as OpenMP's
    had_cuda: bool = False

    @classmethod
    def of_this_process(cls) -> "LostThreads":
        libraries: set[str] = set()
        named, known = 0, {threading.get_native_id()}
        for thread, frames in frames_of_other_threads():
            known.add(thread.native_id or 0)
            words = {_first_word(thread.name), *map(_package, frames)}
            if thread is not threading.main_thread() and words.isdisjoint(_BYSTANDERS):
                named += 1
                libraries |= {word for word in words if not origins.is_own_name(word)}
        names = system.threads()
        native = [name for number, name in names.items() if number not in known]
        unnamed = sum(name == names.get(os.getpid()) for name in native)
        words = {_first_word(name) for name in native if name != names.get(os.getpid())}
        torch = sys.modules["torch"]
        had_cuda = "cuda" in words or torch.cuda.is_initialized()
        libraries = (libraries | words) - _BYSTANDERS - sys.stdlib_module_names
        return cls(frozenset(libraries), named + len(words - _BYSTANDERS), unnamed, had_cuda)

    def may_have_caused(self, error: BaseException) -> bool:
        """Say whether the fork can be this error's cause. A wrong yes costs only time."""
        seen: list[BaseException] = []
        cause: BaseException | None = error
        while cause is not None and not any(cause is each for each in seen):
            seen.append(cause)
            cause = cause.__cause__ or cause.__context__
        texts = [summarize(each) for each in seen if not isinstance(each, (KeyError, FileNotFoundError))]
        if any(_SAYS_IT_WAS_FORKED.search(text) or (self.had_cuda and _NAMES_CUDA.search(text)) for text in texts):
            return True
        packages = {_package(frame) for each in seen for frame, _ in traceback.walk_tb(each.__traceback__)}
        return not packages.isdisjoint(self.libraries)
