"""Settings of Python and torch that a comparison of globals can't see, or would leave alone as private."""

import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

from surefeed._base import integrations
from surefeed._base.integrations import Setting
from surefeed._introspection import origins
from surefeed._shipping.steps import Call

Found = Iterator[Setting]


def _safe_globals(serialization: Any) -> Found:
    allowed: list[Any] = getattr(serialization, "get_safe_globals", list)()
    common = ("numpy", "argparse", "pathlib", "collections", "types")  # other libraries add their own at import
    if added := [e for e in allowed if origins.holds_own_code(e) or getattr(e, "__module__", "").startswith(common)]:
        yield Setting("torch.serialization", "", "add_safe_globals()", added, holds_code=True)


def _url_opener(request: Any) -> Found:
    """`urlopen` installs a plain opener by itself; only one with a say of the user's travels."""
    opener = request._opener
    if opener is not None:
        usual = ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPDefaultError", "HTTPRedirect", "FTP", "File", "Data")
        names = {type(handler).__name__ for handler in opener.handlers} - {"HTTPErrorProcessor"}
        proxies = [handler.proxies for handler in opener.handlers if hasattr(handler, "proxies")]
        is_plain = names <= {f"{name}Handler" for name in usual} and proxies in ([], [request.getproxies()])
        if not is_plain:
            yield Setting("urllib.request", "", "install_opener()", opener, holds_code=True)
        elif opener.addheaders != request.OpenerDirector().addheaders:
            yield Setting("urllib.request", "", "install_opener()", Call(_opener_with, opener.addheaders))


def _opener_with(headers: list[tuple[str, str]]) -> Any:
    import urllib.request

    opener = urllib.request.build_opener()
    opener.addheaders = headers
    return opener


def _import_hooks(system: Any) -> Found:
    for name in ("meta_path", "path_hooks"):
        if own := [hook for hook in getattr(system, name) if origins.holds_own_code(hook)]:
            yield Setting("sys", "", name, own, merge=True, holds_code=True)


def _alarm_handler(signal: Any) -> Found:
    """For a dataset that puts a time limit on its samples."""
    handler = signal.getsignal(signal.SIGALRM)
    for name in ("alarm", "setitimer") if origins.holds_own_code(handler) else ():
        keywords = {"signalnum": int(signal.SIGALRM), "handler": handler}
        yield Setting("signal", "", "signal()", keywords, merge=True, holds_code=True, needs=name)


_READERS: dict[str, Callable[[Any], Found]] = {
    "signal": _alarm_handler,
    "sys": _import_hooks,
    "torch.serialization": _safe_globals,
    "urllib.request": _url_opener,
}


def read(modules: Container[str]) -> list[Setting]:
    """Those of these modules."""
    found = [
        setting for name, reader in _READERS.items() if sys.modules.get(name) for setting in reader(sys.modules[name])
    ]
    found += [setting for library in integrations.loaded() for setting in library.settings()]
    return [setting for setting in found if setting.module in modules]
