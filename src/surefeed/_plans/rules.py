"""The table's rows for Python, NumPy and torch. To add a call that has no side effect, put its name in a row.

A row with a rule is batched where that rule is exact. Any other call runs for each sample.
"""

from typing import Any

from surefeed._plans import arithmetic, collation, graph, indexing
from surefeed._plans.graph import Batched, Node, Whole, list_functions, list_methods

NEW: dict[str, Any] = {"is_new": "always"}
WHOLE: dict[str, Any] = {"rule_takes_whole": True}
CONVERTS: dict[str, Any] = {"is_new": "if converted"}


def load() -> None:
    """Make the rows of all libraries that have been imported count."""
    graph.take_in_new_modules()


def _tensor(node: Node) -> Batched | None:
    return (collation.tensor_of_numbers if type(node.arguments[0]) is Whole else arithmetic.cast)(node)


def _typed_tensor(node: Node) -> Batched | None:
    return (collation.tensor_of_numbers if type(node.arguments[0]) is Whole else arithmetic.typed_tensor)(node)


def _stack(node: Node) -> Batched | None:
    return (collation.stack if type(node.arguments[0]) is Whole else indexing.join)(node)


# Python.

list_functions(
    "operator", "add sub mul truediv neg abs lt le gt ge eq ne and_ or_ xor invert", arithmetic.elementwise, **NEW
)
list_functions("operator", "floordiv mod matmul lshift rshift", **NEW)
list_functions("operator", "pow", arithmetic.power, **NEW)
list_functions("operator", "getitem pos")
list_functions("builtins", "int float", arithmetic.cast)
list_functions("builtins", "abs", arithmetic.elementwise, **NEW)
list_functions("builtins", "str repr ascii format round divmod pow ord chr any all min max sum")
list_functions("builtins", "list tuple sorted", **NEW)
list_functions("surefeed._plans.symbols", "join_texts")
list_functions("math", "ceil floor sqrt exp log log2 log10 log1p sin cos tan radians degrees isnan fabs pow")
list_functions("os.path", "join basename dirname split splitext normpath")
list_functions("pathlib", "Path PurePath PosixPath")
list_functions("json", "loads", **NEW)
list_functions("ast", "literal_eval", **NEW)
list_functions("re", "sub split findall")
list_functions("io", "BytesIO")
list_methods("io", "BytesIO", "")
list_methods("builtins", "list tuple dict range str bytes", "__getitem__", takes_any=True)
list_methods("builtins", "list", "__len__", indexing.length, takes_any=True)
list_methods("builtins", "tuple dict range str bytes", "__len__", takes_any=True)
list_methods("collections", "OrderedDict", "__getitem__ __len__ get", takes_any=True)
list_methods("builtins", "dict", "get", takes_any=True)
list_methods("builtins", "list dict", "copy", takes_any=True, **NEW)
list_methods("builtins", "list tuple str bytes", "index count")
list_methods("builtins", "list", "append extend insert pop reverse sort", writes=True)
list_methods("builtins", "dict", "pop update", writes=True)
list_methods("builtins", "str bytes", "split rsplit splitlines", **NEW)
list_methods(
    "builtins",
    "str bytes",
    "capitalize casefold decode encode endswith find format join ljust lower lstrip partition removeprefix "
    "removesuffix replace rfind rjust rpartition rstrip startswith strip title upper zfill",
)
list_methods("pathlib", "PurePath", "name stem suffix parent parts", is_attribute=True)
list_methods("pathlib", "PurePath", "joinpath with_name with_stem with_suffix as_posix relative_to")
list_methods("pathlib", "PurePath", "read_text read_bytes", reads_file=True)
graph.add_methods_as_functions(str, "format join")

# NumPy.

_ARRAYS, _NUMPY = "ndarray memmap", "ndarray memmap generic"
_REDUCTIONS = "sum mean std var min max any all argmin argmax"
list_functions("numpy", "array copy", arithmetic.cast, **NEW)
list_functions("numpy", "asarray ascontiguousarray", arithmetic.cast, **CONVERTS)
list_functions("numpy", "float16 float32 float64 int8 int16 int32 int64 uint8 uint16", arithmetic.cast, **CONVERTS)
list_functions("numpy", "reshape ravel expand_dims squeeze", indexing.reshape)
list_functions("numpy", "transpose moveaxis swapaxes", indexing.permute)
list_functions("numpy", "concatenate stack", indexing.join, **NEW)
list_functions("numpy", _REDUCTIONS, arithmetic.reduction, **NEW)
list_functions("numpy", "clip", arithmetic.bounded, **NEW)
list_functions(
    "numpy",
    "add subtract multiply divide negative abs sqrt square floor ceil rint trunc isnan isfinite logical_and logical_or "
    "logical_not",
    arithmetic.elementwise,
    **NEW,
)
list_functions("numpy", "log log2 log10 log1p exp expm1 sin cos tanh", arithmetic.by_vector_code, **NEW)
list_functions(
    "numpy",
    "append arange arctan2 argsort bincount count_nonzero cumsum delete digitize dot dstack eye full full_like hstack "
    "insert interp isin linspace maximum median minimum nan_to_num nanmax nanmean nanmin nanstd ones ones_like pad "
    "percentile power prod repeat roll round searchsorted sign sort take tan tile unique vstack where zeros zeros_like",
    **NEW,
)
list_functions("numpy", "atleast_1d atleast_2d broadcast_to diff flip fliplr flipud frombuffer rot90 split")
list_functions("numpy.linalg", "norm", **NEW)
list_functions("numpy", "load fromfile loadtxt", reads_file=True, **NEW)
list_methods("numpy", _ARRAYS, "__getitem__", indexing.indexing)
list_methods("numpy", _ARRAYS, "__len__", indexing.length)
list_methods("numpy", _NUMPY, "shape size", is_attribute=True)
list_methods("numpy", _NUMPY, "T", indexing.permute, is_attribute=True)
list_methods("numpy", _NUMPY, "astype copy item", arithmetic.cast, **NEW)
list_methods("numpy", _NUMPY, "reshape ravel squeeze view", indexing.reshape)
list_methods("numpy", _NUMPY, "flatten", indexing.reshape, **NEW)
list_methods("numpy", _NUMPY, "transpose swapaxes", indexing.permute)
list_methods("numpy", _NUMPY, _REDUCTIONS, arithmetic.reduction, **NEW)
list_methods("numpy", _NUMPY, "clip", arithmetic.bounded, **NEW)
list_methods("numpy", _NUMPY, "argsort cumsum dot nonzero prod repeat take tolist tobytes", **NEW)
list_methods("numpy", _NUMPY, "round")
list_methods("numpy", _ARRAYS, "fill sort", writes=True)
list_functions("soundfile", "read", reads_file=True, **NEW)

# torch.

_EXACT = "add sub mul div neg abs floor ceil eq ne lt le gt ge isnan logical_and logical_or logical_not"
_LOOPED = (
    "argmax argmin argsort cos cumsum exp flip gather index_select log log10 log1p log2 masked_fill matmul max maximum "
    "mean min minimum nan_to_num nonzero norm pow prod repeat_interleave roll round sigmoid sign sin softmax sqrt "
    "square std tanh tile tril triu var where"
)
list_functions("torch", "tensor", _tensor, **NEW, **WHOLE)
list_functions("torch", "as_tensor", _tensor, **CONVERTS, **WHOLE)
list_functions("torch", "from_numpy", arithmetic.cast)
list_functions(
    "torch", "Tensor FloatTensor DoubleTensor LongTensor IntTensor BoolTensor", _typed_tensor, **CONVERTS, **WHOLE
)
list_functions("torch", "stack", _stack, **NEW, **WHOLE)
list_functions("torch", "cat concat", indexing.join, **NEW)
list_functions("torch", "arange eye full full_like linspace ones ones_like zeros zeros_like", **NEW)
list_functions("torch.nn.functional", "pad one_hot interpolate normalize", **NEW)
list_functions("torch.nn.utils.rnn", "pad_sequence", collation.pad_sequence, **NEW, **WHOLE)
for _names, _rule, _facts in [
    (_EXACT, arithmetic.elementwise, NEW),
    ("clamp clip", arithmetic.bounded, NEW),
    ("sum any all amin amax", arithmetic.reduction, NEW),
    ("clone", arithmetic.cast, NEW),
    ("reshape flatten squeeze unsqueeze", indexing.reshape, {}),
    ("permute transpose movedim t", indexing.permute, {}),
    (_LOOPED, None, NEW),
    ("chunk narrow split unbind", None, {}),
]:
    list_functions("torch", _names, _rule, **_facts)
    list_methods("torch", "Tensor", _names, _rule, **_facts)
list_methods("torch", "Tensor", "__getitem__", indexing.indexing)
list_methods("torch", "Tensor", "__len__ size", indexing.length)
list_methods("torch", "Tensor", "shape", is_attribute=True)
list_methods("torch", "Tensor", "T", indexing.permute, is_attribute=True)
list_methods(
    "torch", "Tensor", "float double half bfloat16 long int short bool byte to type", arithmetic.cast, **CONVERTS
)
list_methods("torch", "Tensor", "detach contiguous cpu numpy item", arithmetic.cast)
list_methods("torch", "Tensor", "view", indexing.reshape)
list_methods("torch", "Tensor", "repeat tolist new_zeros new_ones new_full", **NEW)
list_methods("torch", "Tensor", "expand expand_as numel unfold")
list_methods("torch", "Tensor", "add_ sub_ mul_ div_ clamp_ copy_ fill_ masked_fill_ scatter_ zero_", writes=True)
list_methods("torch", "Size", "__getitem__ __len__")
