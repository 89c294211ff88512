"""Hugging Face's tokenizers: a setting that their pickle drops."""

from collections.abc import Iterable
from typing import Any

from surefeed._base.integrations import Handle, Integration
from surefeed._shipping.descriptors import Packing


class Support(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("tokenizers", "Tokenizer", _tokenizer)]


def _tokenizer(tokenizer: Any, _: Packing) -> Any:
    maker, arguments, state = tokenizer.__reduce_ex__(5)[:3]
    return maker, arguments, (state, tokenizer.encode_special_tokens), None, None, _fill_tokenizer


def _fill_tokenizer(tokenizer: Any, state: tuple[Any, bool]) -> None:
    tokenizer.__setstate__(state[0])
    tokenizer.encode_special_tokens = state[1]
