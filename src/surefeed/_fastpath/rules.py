"""The table's rows for Python, NumPy and torch. To add a call that has no side effect, put its name in a row.

A row with a rule is batched where that rule is exact. Any other call runs for each sample.
"""

from typing import Any

from surefeed._fastpath import arithmetic, casts, collation, gather, shapes, table
from surefeed._fastpath.graph import Batched, Node, Whole
from surefeed._fastpath.table import functions, methods

NEW: dict[str, Any] = {"is_new": "always"}
WHOLE: dict[str, Any] = {"rule_takes_whole": True}
CONVERTS: dict[str, Any] = {"is_new": "if converted"}


def load() -> None:
    """Make the rows of all libraries that have been imported count."""
    table.take_in_new_modules()


def _tensor(node: Node) -> Batched | None:
    return (collation.tensor_of_numbers if type(node.arguments[0]) is Whole else casts.cast)(node)


def _typed_tensor(node: Node) -> Batched | None:
    return (collation.tensor_of_numbers if type(node.arguments[0]) is Whole else casts.typed_tensor)(node)


def _stack(node: Node) -> Batched | None:
    return (collation.stack if type(node.arguments[0]) is Whole else shapes.join)(node)


# Python.

functions(
    "operator", "add sub mul truediv neg abs lt le gt ge eq ne and_ or_ xor invert", arithmetic.elementwise, **NEW
)
functions("operator", "floordiv mod matmul lshift rshift", **NEW)
functions("operator", "pow", arithmetic.power, **NEW)
functions("operator", "getitem pos")
functions("builtins", "int float", casts.cast)
functions("builtins", "abs", arithmetic.elementwise, **NEW)
functions("builtins", "str repr ascii format round divmod pow ord chr any all min max sum")
functions("builtins", "list tuple sorted", **NEW)
functions("surefeed._fastpath.rewriting", "join_texts")
functions("math", "ceil floor sqrt exp log log2 log10 log1p sin cos tan radians degrees isnan fabs pow")
functions("os.path", "join basename dirname split splitext normpath")
functions("pathlib", "Path PurePath PosixPath")
functions("json", "loads", **NEW)
functions("ast", "literal_eval", **NEW)
functions("re", "sub split findall")
functions("io", "BytesIO")
methods("io", "BytesIO", "")
methods("builtins", "list tuple dict range str bytes", "__getitem__", takes_any=True)
methods("builtins", "list", "__len__", shapes.length, takes_any=True)
methods("builtins", "tuple dict range str bytes", "__len__", takes_any=True)
methods("collections", "OrderedDict", "__getitem__ __len__ get", takes_any=True)
methods("builtins", "dict", "get", takes_any=True)
methods("builtins", "list dict", "copy", takes_any=True, **NEW)
methods("builtins", "list tuple str bytes", "index count")
methods("builtins", "list", "append extend insert pop reverse sort", writes=True)
methods("builtins", "dict", "pop update", writes=True)
methods("builtins", "str bytes", "split rsplit splitlines", **NEW)
methods(
    "builtins",
    "str bytes",
    "capitalize casefold decode encode endswith find format join ljust lower lstrip partition removeprefix "
    "removesuffix replace rfind rjust rpartition rstrip startswith strip title upper zfill",
)
methods("pathlib", "PurePath", "name stem suffix parent parts", is_attribute=True)
methods("pathlib", "PurePath", "joinpath with_name with_stem with_suffix as_posix relative_to")
methods("pathlib", "PurePath", "read_text read_bytes", reads_file=True)
table.add_methods_as_functions(str, "format join")

# NumPy.

_ARRAYS, _NUMPY = "ndarray memmap", "ndarray memmap generic"
_REDUCTIONS = "sum mean std var min max any all argmin argmax"
functions("numpy", "array copy", casts.cast, **NEW)
functions("numpy", "asarray ascontiguousarray", casts.cast, **CONVERTS)
functions("numpy", "float16 float32 float64 int8 int16 int32 int64 uint8 uint16", casts.cast, **CONVERTS)
functions("numpy", "reshape ravel expand_dims squeeze", shapes.reshape)
functions("numpy", "transpose moveaxis swapaxes", shapes.permute)
functions("numpy", "concatenate stack", shapes.join, **NEW)
functions("numpy", _REDUCTIONS, arithmetic.reduction, **NEW)
functions("numpy", "clip", arithmetic.bounded, **NEW)
functions(
    "numpy",
    "add subtract multiply divide negative abs sqrt square floor ceil rint trunc isnan isfinite logical_and logical_or "
    "logical_not",
    arithmetic.elementwise,
    **NEW,
)
functions("numpy", "log log2 log10 log1p exp expm1 sin cos tanh", arithmetic.by_vector_code, **NEW)
functions(
    "numpy",
    "append arange arctan2 argsort bincount count_nonzero cumsum delete digitize dot dstack eye full full_like hstack "
    "insert interp isin linspace maximum median minimum nan_to_num nanmax nanmean nanmin nanstd ones ones_like pad "
    "percentile power prod repeat roll round searchsorted sign sort take tan tile unique vstack where zeros zeros_like",
    **NEW,
)
functions("numpy", "atleast_1d atleast_2d broadcast_to diff flip fliplr flipud frombuffer rot90 split")
functions("numpy.linalg", "norm", **NEW)
functions("numpy", "load fromfile loadtxt", reads_file=True, **NEW)
methods("numpy", _ARRAYS, "__getitem__", gather.indexing)
methods("numpy", _ARRAYS, "__len__", shapes.length)
methods("numpy", _NUMPY, "shape size", is_attribute=True)
methods("numpy", _NUMPY, "T", shapes.permute, is_attribute=True)
methods("numpy", _NUMPY, "astype copy item", casts.cast, **NEW)
methods("numpy", _NUMPY, "reshape ravel squeeze view", shapes.reshape)
methods("numpy", _NUMPY, "flatten", shapes.reshape, **NEW)
methods("numpy", _NUMPY, "transpose swapaxes", shapes.permute)
methods("numpy", _NUMPY, _REDUCTIONS, arithmetic.reduction, **NEW)
methods("numpy", _NUMPY, "clip", arithmetic.bounded, **NEW)
methods("numpy", _NUMPY, "argsort cumsum dot nonzero prod repeat take tolist tobytes", **NEW)
methods("numpy", _NUMPY, "round")
methods("numpy", _ARRAYS, "fill sort", writes=True)
functions("soundfile", "read", reads_file=True, **NEW)

# torch.

_EXACT = "add sub mul div neg abs floor ceil eq ne lt le gt ge isnan logical_and logical_or logical_not"
_LOOPED = (
    "argmax argmin argsort cos cumsum exp flip gather index_select log log10 log1p log2 masked_fill matmul max maximum "
    "mean min minimum nan_to_num nonzero norm pow prod repeat_interleave roll round sigmoid sign sin softmax sqrt "
    "square std tanh tile tril triu var where"
)
functions("torch", "tensor", _tensor, **NEW, **WHOLE)
functions("torch", "as_tensor", _tensor, **CONVERTS, **WHOLE)
functions("torch", "from_numpy", casts.cast)
functions(
    "torch", "Tensor FloatTensor DoubleTensor LongTensor IntTensor BoolTensor", _typed_tensor, **CONVERTS, **WHOLE
)
functions("torch", "stack", _stack, **NEW, **WHOLE)
functions("torch", "cat concat", shapes.join, **NEW)
functions("torch", "arange eye full full_like linspace ones ones_like zeros zeros_like", **NEW)
functions("torch.nn.functional", "pad one_hot interpolate normalize", **NEW)
functions("torch.nn.utils.rnn", "pad_sequence", collation.pad_sequence, **NEW, **WHOLE)
for _names, _rule, _facts in [
    (_EXACT, arithmetic.elementwise, NEW),
    ("clamp clip", arithmetic.bounded, NEW),
    ("sum any all amin amax", arithmetic.reduction, NEW),
    ("clone", casts.cast, NEW),
    ("reshape flatten squeeze unsqueeze", shapes.reshape, {}),
    ("permute transpose movedim t", shapes.permute, {}),
    (_LOOPED, None, NEW),
    ("chunk narrow split unbind", None, {}),
]:
    functions("torch", _names, _rule, **_facts)
    methods("torch", "Tensor", _names, _rule, **_facts)
methods("torch", "Tensor", "__getitem__", gather.indexing)
methods("torch", "Tensor", "__len__ size", shapes.length)
methods("torch", "Tensor", "shape", is_attribute=True)
methods("torch", "Tensor", "T", shapes.permute, is_attribute=True)
methods("torch", "Tensor", "float double half bfloat16 long int short bool byte to type", casts.cast, **CONVERTS)
methods("torch", "Tensor", "detach contiguous cpu numpy item", casts.cast)
methods("torch", "Tensor", "view", shapes.reshape)
methods("torch", "Tensor", "repeat tolist new_zeros new_ones new_full", **NEW)
methods("torch", "Tensor", "expand expand_as numel unfold")
methods("torch", "Tensor", "add_ sub_ mul_ div_ clamp_ copy_ fill_ masked_fill_ scatter_ zero_", writes=True)
methods("torch", "Size", "__getitem__ __len__")
