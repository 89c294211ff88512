"""Transformers, for the fast path: a fast tokenizer is called once a batch, and its collators work on columns."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from surefeed._base.integrations import Handle, Integration, is_instance
from surefeed._plans import collation, graph
from surefeed._plans.graph import Batched, Entry, Node, Unbatched, Whole
from surefeed._plans.run import Run
from surefeed._plans.symbols import Method, Symbol

if TYPE_CHECKING:
    from surefeed._plans.tracer import Trace

_BASE, _COLLATORS = "transformers.tokenization_utils_base", "transformers.data.data_collator"
_FIELDS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
}
_OPTIONS = frozenset(
    "add_special_tokens max_length padding return_attention_mask return_special_tokens_mask return_tensors "
    "return_token_type_ids truncation".split()
)
_ENCODING = "__call__ encode encode_plus _encode_plus _batch_encode_plus _convert_encoding _switch_to_input_mode"
_SETTINGS = frozenset("model_max_length vocab_size padding_side".split())


def _is_stock(trace: "Trace", tokenizer: Any, names: str) -> bool:
    """Say whether these methods are those that all tokenizers share."""
    found = (trace.guards.same(getattr, type(tokenizer), name, None) for name in names.split())
    is_shared = all(each is None or "/transformers/tokenization_utils" in each.__code__.co_filename for each in found)
    return is_shared and vars(tokenizer).keys().isdisjoint(names.split())


class _Encoded(NamedTuple):
    encodings: list[Any]


def _field(encoded: Any, name: str, example: Any) -> Any:
    if type(encoded) is not _Encoded:
        raise Unbatched
    ragged = graph.ragged_of([getattr(each, _FIELDS[name]) for each in encoded.encodings])
    if type(example) is list:
        return ragged
    rows = graph.regular(ragged, example[0])
    if type(rows) is graph.Ragged:
        return [row[None] for row in graph.unstacked(rows, example[0])]
    return rows[:, None]


def _field_rule(node: Node) -> Batched | None:
    source, name, example = *node.arguments, node.example
    if not source.rule or source.is_constant or type(name) is not str or name not in _FIELDS:
        return None
    return Batched(lambda _, encoded: _field(encoded, name, example), (source,), takes_any=True)


def _encoding_rule(tokenizer: Any, node: Node) -> Batched | None:
    texts, options, example = node.arguments, dict(node.keywords), node.example
    texts = texts[:1] if texts[1:] == (None,) else texts
    are_texts = all(type(each) is Node and each.kind is str and not each.is_constant for each in texts)
    if (
        not are_texts
        or len(texts) > 2
        or not options.keys() <= _OPTIONS
        or any(map(graph.is_computed, options.values()))
    ):
        return None
    if options.get("padding") in (True, "longest"):  # one text is as long as the longest
        options["padding"] = False
    adds_special_tokens, is_only_ids = options.get("add_special_tokens", True), node.name == "encode"
    options.pop("return_tensors", None)

    def compute(_: Run, *given: list[str]) -> Any:
        if len(given) == 2 and not all(given[1]):  # an empty second text counts as none
            raise Unbatched
        tokenizer("", **options)  # it sets the backend's truncation and padding
        backend = tokenizer.backend_tokenizer
        encode = getattr(backend, "encode_batch_fast", backend.encode_batch)
        found = _Encoded(
            encode(list(zip(*given)) if len(given) == 2 else given[0], add_special_tokens=adds_special_tokens)
        )
        return _field(found, "input_ids", example) if is_only_ids else found

    return Batched(compute, texts, takes_any=True)


class _Tokenizer(Symbol):
    def __init__(self, trace: "Trace", tokenizer: Any) -> None:
        super().__init__(trace)
        self._tokenizer = tokenizer

    @property
    def title(self) -> str:
        return "a tokenizer"

    def truth(self) -> bool:
        return True

    def _record(self, name: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        tokenizer = self._tokenizer
        if not _is_stock(self.trace, tokenizer, _ENCODING) or getattr(
            tokenizer.backend_tokenizer.model, "dropout", False
        ):
            self.give_up("uses special code or dropout in")
        if not arguments and "text" in keywords:
            arguments = (keywords.pop("text"),)
        is_encoding = name in ("tokenizer", "encode", "encode_plus")
        entry = Entry((lambda node: _encoding_rule(tokenizer, node)) if is_encoding else None, is_new="always")
        return self.trace.call_as(name, function, entry, *arguments, **keywords)

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        return self._record("tokenizer", self._tokenizer, *arguments, **keywords)

    def attribute(self, name: str) -> Any:
        tokenizer = self._tokenizer
        if name in _SETTINGS or name.endswith(("_token", "_token_id")):
            return self.trace.stand_in(self.trace.guards.equal(getattr, tokenizer, name))
        if name not in ("encode", "encode_plus", "tokenize", "convert_tokens_to_ids", "pad"):
            return super().attribute(name)
        return Method(self.trace, lambda *given, **named: self._record(name, getattr(tokenizer, name), *given, **named))


# Collators.


def _fields_of_batch(node: Node) -> dict[str, Node] | None:
    """Return the nodes of the samples' fields, if the call makes a tensor of each and does nothing else."""
    whole = node.arguments[0]
    fields = graph.fields_of(whole.node) if type(whole) is Whole and len(node.operands) == 1 else None
    if not fields or not all(type(each) is Node and not each.is_constant for each in fields.values()):
        return None
    names = ["labels" if name == "label" else name for name in fields]
    is_whole = sorted(names) == sorted(node.example) and "label_ids" not in fields
    is_plain = all(
        type(each) is torch.Tensor and each.is_cpu and each.is_contiguous() for each in node.example.values()
    )
    return dict(zip(names, fields.values())) if is_whole and is_plain else None


def _stacked(run: Run, column: Any, model: torch.Tensor) -> torch.Tensor:
    """Return a field whose samples are alike. A conversion is made only where it is the collator's too."""
    if type(column) is list and type(column[0]) is list and model.ndim == 2 and model.dtype is torch.int64:
        column = graph.ragged_of(column)
    if type(column) is graph.Ragged and len(set(column.lengths)) == 1 and column.lengths[0]:
        column = column.values.reshape(run.count, -1)
    if not isinstance(column, graph.ARRAYS):
        raise Unbatched
    tensor = torch.as_tensor(column)
    if tensor.dtype != model.dtype and (tensor.dtype, model.dtype) != (torch.float64, torch.float32):
        raise Unbatched
    return collation.owned(run, tensor.to(model.dtype))


def _default_rule(node: Node) -> Batched | None:
    fields, models = _fields_of_batch(node), node.example
    if not fields:
        return None

    def compute(run: Run, *given: Any) -> Any:
        return {name: _stacked(run, column, model) for (name, model), column in zip(models.items(), given)}

    return Batched(compute, tuple(fields[name] for name in models), takes_any=True)


def _padding_rule(collator: Any, node: Node) -> Batched | None:
    fields, models, tokenizer = _fields_of_batch(node), dict(node.example), collator.tokenizer
    if not fields or "input_ids" not in fields or tokenizer.model_input_names[0] != "input_ids":
        return None
    if any(model.ndim != 2 or model.dtype is not torch.int64 for name, model in models.items() if name in _FIELDS):
        return None
    kind = type(node.example)

    def compute(run: Run, *given: Any) -> Any:
        if collator.padding not in (True, "longest") or collator.return_tensors != "pt":
            raise Unbatched
        fills = {"input_ids": tokenizer.pad_token_id, "token_type_ids": tokenizer.pad_token_type_id}
        fills |= {"attention_mask": 0, "special_tokens_mask": 1}
        found = {name: graph.ragged_of(column) if name in fills else column for name, column in zip(models, given)}
        lengths, step = found["input_ids"].lengths, collator.pad_to_multiple_of or 1
        width, is_left = -(-max(lengths) // step) * step, tokenizer.padding_side == "left"
        for name, column in found.items():
            if name in fills:
                if column.lengths != lengths or 0 in lengths:
                    raise Unbatched
                wide = column._replace(values=column.values.astype(np.int64, copy=False))
                column = graph.padded(wide, width, fills[name], is_left=is_left)
            found[name] = _stacked(run, column, models[name])
        return kind(found)

    return Batched(compute, tuple(fields[name] for name in models), takes_any=True)


graph.list_methods(_BASE, "BatchEncoding", "__getitem__ __getattr__", _field_rule)
graph.list_methods(_BASE, "BatchEncoding", "__len__ get")
graph.list_methods(_BASE, "BatchEncoding", "pop update", writes=True)
graph.list_functions(
    _COLLATORS, "default_data_collator torch_default_data_collator", _default_rule, rule_takes_whole=True
)


class TransformersSupport(Integration):
    def symbol_for(self, trace: Any, thing: Any) -> Any:
        if is_instance(thing, _BASE, "PreTrainedTokenizerBase") and thing.is_fast:
            return _Tokenizer(trace, thing)
        collators = vars(sys.modules.get(_COLLATORS, TransformersSupport))
        if (
            type(thing) is collators.get("DefaultDataCollator")
            and trace.guards.same(getattr, thing, "return_tensors") == "pt"
        ):
            entry = Entry(_default_rule, rule_takes_whole=True)
        elif type(thing) is collators.get("DataCollatorWithPadding") and _is_stock(trace, thing.tokenizer, "pad _pad"):
            trace.guards.same(getattr, thing, "tokenizer")
            entry = Entry(lambda node: _padding_rule(thing, node), rule_takes_whole=True)
        else:
            return None
        if not trace.guards.same(getattr, type(thing), "__call__").__code__.co_filename.endswith("data_collator.py"):
            return None
        return Method(trace, lambda samples: trace.call_as(type(thing).__name__, thing, entry, samples))


# Hugging Face's tokenizers: a setting that their pickle drops.


class TokenizersSupport(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("tokenizers", "Tokenizer", _tokenizer)]


def _tokenizer(tokenizer: Any, _: Any) -> Any:
    maker, arguments, state = tokenizer.__reduce_ex__(5)[:3]
    return maker, arguments, (state, tokenizer.encode_special_tokens), None, None, _fill_tokenizer


def _fill_tokenizer(tokenizer: Any, state: tuple[Any, bool]) -> None:
    tokenizer.__setstate__(state[0])
    tokenizer.encode_special_tokens = state[1]
