"""Compile the kernels into a file in the user's cache, and hand them out once they are checked against Pillow."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import platform
import re
import runpy
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any

import numpy as np

# Compile the kernels into a file in the user's cache, and load that file.
#
# Importing Numba and reading its own cache would take half a second in each process. llvmlite, on which Numba rests,
# loads an object file in a tenth of that. Run as a script, this module compiles, and imports nothing of surefeed's.

_KERNELS = Path(__file__).with_name("kernels.py")
# What Numba would call to report an exception or to free an array. The kernels have neither.
_NEVER_CALLED = re.compile(r"^declare (.* @(?:numba_|NRT_|_?Py).*)$", re.MULTILINE)


def _folder() -> Path | None:
    """Return a folder that only this user can write to, as what lies there is run."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for folder in (Path(home, "surefeed"), Path(tempfile.gettempdir(), f"surefeed-{os.getuid()}")):
        with contextlib.suppress(OSError):  # the next one may serve
            folder.mkdir(0o700, parents=True, exist_ok=True)
            found = folder.stat()
            if found.st_uid == os.getuid() and not found.st_mode & 0o022 and os.access(folder, os.W_OK):
                return folder
    return None


def cache_file(numpy_version: str) -> Path | None:
    """Return where the kernels for this processor and this installation lie, or will."""
    with open("/proc/cpuinfo") as lines:
        flags = next((line for line in lines if line.startswith("flags")), "")
    numba = importlib.util.find_spec("numba")
    version = [each.name for each in Path(str(numba and numba.origin)).parent.parent.glob("numba-*")]
    key = hashlib.sha256(
        _KERNELS.read_bytes() + Path(__file__).read_bytes() + f"{flags}{version}{numpy_version}".encode()
    )
    folder = _folder()
    return folder and folder / f"kernels-{key.hexdigest()[:24]}"


def start_compiling(file: Path) -> None:
    """Compile the kernels in a separate process, unless one is doing so already.

    The compiler is nobody's child, so that it finishes even if the job is shorter.
    """
    import fcntl

    with open(file.with_suffix(".lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        line: list[Any] = [
            "/bin/sh",
            "-c",
            '"$@" &',
            "sh",
            sys.executable,
            "-c",
            f"import runpy; runpy.run_path({__file__!r}, {{}}, '__main__')",
            file,
        ]
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "NUMBA_DISABLE_JIT": "0"}
        subprocess.run(line, pass_fds=[lock.fileno()], start_new_session=True, env=environment, cwd="/", **quiet)


def _function(address: int, count: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * count)(address)


@functools.cache
def _llvm() -> Any:
    llvm = importlib.import_module("llvmlite.binding")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def load(file: Path) -> Any:
    """Return the kernels as attributes, or a text that says why they could not be compiled. Raises OSError."""
    digest, _, content = file.read_bytes().partition(b"\n")
    if digest.decode("latin-1") != hashlib.sha256(content).hexdigest():
        file.unlink()
        raise FileNotFoundError(file)
    found, llvm = json.loads(content), None
    if type(found) is str:
        return found
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), llvm.Target.from_default_triple().create_target_machine()
    )
    for _, _, code in found.values():
        engine.add_object_file(llvm.ObjectFileRef.from_data(bytes.fromhex(code)))
    engine.finalize_object()
    functions = {
        name: _function(engine.get_function_address(symbol), count) for name, (symbol, count, _) in found.items()
    }
    engine.detach()  # a thread may still be in a kernel when the program ends
    return types.SimpleNamespace(**functions)


def compiled_here() -> Any:
    """Return kernels that this process has compiled, and in which Numba can report an index out of bounds."""
    exported = runpy.run_path(str(_KERNELS))["EXPORTED"]
    return types.SimpleNamespace(kept=exported, **{name: kernel.ctypes for name, kernel in exported.items()})


def _object_files() -> dict[str, tuple[str, int, str]]:
    """Return each kernel's symbol, its number of arguments, and its machine code."""
    found = {}
    for name, kernel in runpy.run_path(str(_KERNELS))["EXPORTED"].items():
        llvm = _llvm()
        module = llvm.parse_assembly(_NEVER_CALLED.sub(r"define internal \1 { unreachable }", kernel.inspect_llvm()))
        needed = [each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]
        if needed:
            raise RuntimeError(f"the kernel {name} needs {needed[0]}")
        processor = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
        machine = llvm.Target.from_default_triple().create_target_machine(opt=3, jit=True, **processor)
        found[name] = kernel.native_name, len(kernel.ctypes.argtypes), machine.emit_object(module).hex()
    return found


def compile_into(file: Path) -> None:
    try:
        content = json.dumps(_object_files())
    except Exception as error:  # the loader reports it
        content = json.dumps(f"{type(error).__name__}: {error}"[:200])
    (partial := file.with_suffix(f".{os.getpid()}")).write_text(
        f"{hashlib.sha256(content.encode()).hexdigest()}\n{content}"
    )
    partial.replace(file)


if __name__ == "__main__":
    os.nice(10)
    compile_into(Path(sys.argv[1]))


# Hand out the kernels, once they are compiled and have been compared with Pillow. Nobody ever waits for them.

IN_USE = "Compiled kernels work on its pictures"
_LOOK_AGAIN_SECONDS = 1.0


@dataclasses.dataclass
class Library:
    """This process's kernels and decoder. Each step that has given other pixels than Pillow's is turned off."""

    kernels: Any = None
    decoder: Any = None
    resizes: bool = True
    recolours: bool = True
    remark: str = ""  # on what is missing
    is_wanted: bool = False  # workers have used them, and their successors would inherit them from this process
    file: Path | None = None
    next_look: float = 0.0


_library = Library()


def _load(library: Library) -> Any:
    """Return the kernels; or None if they may yet come; or a text that says why they won't."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "The kernels for pictures need Linux on x86-64"
    if not importlib.util.find_spec("numba") or not importlib.util.find_spec("llvmlite"):
        return "Install numba for faster pictures"
    if os.environ.get("NUMBA_BOUNDSCHECK") == "1":
        return compiled_here()
    is_first_look, library.file = library.file is None, library.file or cache_file(np.__version__)
    if library.file is None:
        return "Set XDG_CACHE_HOME to a folder of your own for faster pictures"
    try:
        found = load(library.file)
    except FileNotFoundError:
        if is_first_look:
            start_compiling(library.file)
        return None
    return f"Install a numba that fits your NumPy for faster pictures ({found})" if type(found) is str else found


def get() -> Library | None:
    library = _library
    if library.kernels is None and time.monotonic() >= library.next_look:
        library.next_look = float("inf")  # other threads go on with Pillow meanwhile
        try:
            found = _load(library)
            if found is not None and type(found) is not str:
                found = importlib.import_module("surefeed._pictures.photo").checked(Library(found))
        except Exception as error:  # Pillow gives the same pixels, and the summary has the cause
            found = f"The kernels for pictures can't be loaded ({type(error).__name__}: {error})"
        if found is None:
            library.remark = "The kernels for pictures are being compiled"
            library.next_look = time.monotonic() + _LOOK_AGAIN_SECONDS
        elif type(found) is str:
            library.remark = found
        else:
            library.decoder, library.resizes, library.recolours = found.decoder, found.resizes, found.recolours
            library.remark, library.kernels = found.remark, found.kernels
    return library if library.kernels else None


def is_loaded() -> bool:
    return _library.kernels is not None


def summary() -> str:
    return "".join(f". {each}" for each in (_library.kernels and IN_USE, _library.remark) if each)


def note_summary(text: str) -> None:
    """Note from a worker's summary of its plan whether the worker has used the kernels."""
    _library.is_wanted |= IN_USE in text


def load_for_workers() -> None:
    if _library.is_wanted:
        get()
