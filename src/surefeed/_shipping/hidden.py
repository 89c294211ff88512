"""Settings that a comparison of a library's globals can't see, or would leave alone as private.

Each reader gives the fields of a `Change` that follow the module. A name that ends in "()" is called
with the value, or, with `merge`, with its items as keywords. One that ends in "=" is assigned.
"""

from collections.abc import Callable, Iterator
from typing import Any

from . import origins
from .steps import Call

Found = Iterator[tuple[Any, ...]]


def _opencv(cv2: Any) -> Found:
    yield "", "setUseOptimized()", cv2.useOptimized()
    if cv2.getNumThreads() != cv2.getNumberOfCPUs():
        yield "", "setNumThreads()", cv2.getNumThreads()


def _matplotlib(plots: Any) -> Found:
    first = dict(dict.items(plots.rcParamsOrig))  # reading them in the usual way would pick a backend
    yield "", "rcParams", {key: value for key, value in dict.items(plots.rcParams) if value != first.get(key)}, True


def _safe_globals(serialization: Any) -> Found:
    allowed: list[Any] = getattr(serialization, "get_safe_globals", list)()
    common = ("numpy", "argparse", "pathlib", "collections", "types")  # other libraries add their own at import
    if added := [e for e in allowed if origins.holds_own_code(e) or getattr(e, "__module__", "").startswith(common)]:
        yield "", "add_safe_globals()", added, False, True


def _url_opener(request: Any) -> Found:
    """`urlopen` installs a plain opener by itself; only one with a say of the user's travels."""
    opener = request._opener
    if opener is not None:
        usual = ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPDefaultError", "HTTPRedirect", "FTP", "File", "Data")
        names = {type(handler).__name__ for handler in opener.handlers} - {"HTTPErrorProcessor"}
        proxies = [handler.proxies for handler in opener.handlers if hasattr(handler, "proxies")]
        is_plain = names <= {f"{name}Handler" for name in usual} and proxies in ([], [request.getproxies()])
        if not is_plain:
            yield "", "install_opener()", opener, False, True
        elif opener.addheaders != request.OpenerDirector().addheaders:
            yield "", "install_opener()", Call(_opener_with, opener.addheaders)


def _opener_with(headers: list[tuple[str, str]]) -> Any:
    import urllib.request

    opener = urllib.request.build_opener()
    opener.addheaders = headers
    return opener


def _import_hooks(system: Any) -> Found:
    for name in ("meta_path", "path_hooks"):
        if own := [hook for hook in getattr(system, name) if origins.holds_own_code(hook)]:
            yield "", name, own, True, True


def _alarm_handler(signal: Any) -> Found:
    """For a dataset that puts a time limit on its samples."""
    handler = signal.getsignal(signal.SIGALRM)
    for name in ("alarm", "setitimer") if origins.holds_own_code(handler) else ():
        yield "", "signal()", {"signalnum": int(signal.SIGALRM), "handler": handler}, True, True, name


def _mpmath(mpmath: Any) -> Found:
    yield "mp", "prec=", mpmath.mp.prec


def _scikit_learn(sklearn: Any) -> Found:
    yield "", "set_config()", sklearn.get_config(), True


READERS: dict[str, Callable[[Any], Found]] = {
    "cv2": _opencv,
    "mpmath": _mpmath,
    "signal": _alarm_handler,
    "sklearn": _scikit_learn,
    "sys": _import_hooks,
    "matplotlib": _matplotlib,
    "torch.serialization": _safe_globals,
    "urllib.request": _url_opener,
}
