"""torchdata: under `install`, its `StatefulDataLoader` runs on surefeed, and saves surefeed's states."""

import functools
import sys
from typing import Any

import torch

from surefeed._base.integrations import Integration


class Support(Integration):
    def on_install(self, installed: Any) -> None:
        kind = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
        if kind is None or "_runs_on_surefeed" in vars(kind):
            return
        stock = {name: getattr(kind, name) for name in ("__iter__", "_get_iterator", "state_dict", "load_state_dict")}
        ours = {"__iter__": torch.utils.data.DataLoader.__iter__, "_get_iterator": installed.get_iterator}
        ours |= {"state_dict": installed.state_dict, "load_state_dict": installed.load_state_dict}

        def either(name: str) -> Any:
            @functools.wraps(stock[name])
            def method(loader: Any, *arguments: Any, **keywords: Any) -> Any:
                if name == "load_state_dict":  # only torchdata can go on from a state of its own
                    (state,) = (*arguments, *keywords.values())
                    loader._runs_on_surefeed, loader._iterator = not state or "format" in state, None
                return (ours if loader._runs_on_surefeed else stock)[name](loader, *arguments, *keywords.values())

            return method

        kind._runs_on_surefeed = True
        for name in stock:
            setattr(kind, name, either(name))
