"""What we know about torch's ops, by their names: one table, and what follows from it."""

import functools
import re
from typing import Any, Dict, FrozenSet, Iterator, List, NamedTuple, Tuple

import torch

from .._compat.dispatch import schemas
from .._compat.namespaces import is_function_name
from . import containers
from .names import OPERATOR_METHODS, op_name

_FACTORIES = (
    "tensor|as_tensor|zeros|ones|full|empty|arange|linspace|logspace|eye|rand|randn|randint"
    "|randperm"
)
_CONVERSIONS = "to|type|type_as|cpu|cuda"


class Facts(NamedTuple):
    """What holds for one op of torch's."""

    is_factory: bool  # It makes a tensor on the default device.
    is_conversion: bool  # It may move a tensor to another device.
    is_convolution: bool
    is_in_place: bool  # It writes to its first argument.
    is_random: bool
    takes_two_devices: bool  # torch lets its tensors be on different devices.
    keeps_statistics: bool  # It updates running statistics, though its schema does not say so.
    returns_statistics: bool  # They follow its result, and CUDA keeps them in float32.
    reads_between_elements: bool  # It may look at the memory in the gaps of a slice.
    answers_partly_on_cpu: bool  # Its second result is on the CPU, wherever the input is.
    rounds_every_step: bool  # Its half-precision CPU kernel does, while CUDA's rounds once.
    # Its backward step has a kernel of its own with 512 threads or more. torch's generic kernels
    # are compiled with launch bounds, and are never refused.
    has_large_backward: bool
    may_be_narrowed: bool  # It may launch a kernel that `_launch/narrowable.py` lists.


# A fact holds for each op whose name has a match.
_TABLE = {
    "is_factory": f"^({_FACTORIES})$",
    "is_conversion": f"^({_CONVERSIONS})$",
    "is_convolution": r"^_?conv(_transpose)?([123]d|olution)",
    "is_in_place": r"[^_]_$|^__i(and|or|xor|lshift|rshift)__$",
    "is_random": (
        r"^(?!.*backward)(.*(dropout|bernoulli|uniform_|multinomial|rrelu|binomial|dirichlet"
        r"|dot_product|dot_attention|attention_forward|_rnn$|lstm_mps|poisson$|standard_gamma$)"
        r"|rand|normal"
        r"|(exponential|geometric|cauchy|log_normal|uniform)_?$|(lstm|gru|rnn_tanh|rnn_relu)$)"
    ),
    "takes_two_devices": (
        f"^({_FACTORIES}|{_CONVERSIONS}|copy_|index_put_|_foreach_copy_|new_tensor)$"
    ),
    "keeps_statistics": r"(batch|instance)_norm(?!.*backward)",
    "returns_statistics": r"native_(batch|layer)_norm(_legit.*)?$|_batch_norm_with_update",
    "reads_between_elements": r"as_strided",
    "answers_partly_on_cpu": r"^(_pack_padded|_pad_packed)_sequence$",
    "rounds_every_step": (
        r"conv|upsample|grid_sampler|pool|roi_align|col2im|embedding|(?<!rms_)norm(?!al)|softmax"
        r"|glu|lstm|gru|rnn|attention|segment_reduce|cum(sum|prod)|sumexp|put|index_(add|reduce)"
        r"|_index|scatter_(add|reduce)|loss|entropy|kl_div|mm_?$|mv_?$|matmul|linear|dot|dist"
        r"|cosine|trapez|trapz|prod$|lerp|addr|cross|kron|inner|cov$|corrcoef|matrix_|_backward"
    ),
    "has_large_backward": (
        r"upsample_|conv(_transpose|_dilated|_depthwise)?[123]d|pool[123]d|_pad[123]d|grid_sampler"
        r"|(softmax|(layer|group|batch|instance|weight)_norm(_cuda_interface)?|convolution)$"
        r"|^(nll|ctc|cross_entropy|multi_margin|multilabel_margin)_loss|^(lstm|gru)(_cell)?$"
        r"|^(im2col|col2im|embedding|embedding_bag|prelu|pad|flip|roll|rot90|cdist|pdist|renorm)$"
        r"|^masked_(select|scatter)$"
    ),
    "may_be_narrowed": r"upsample|interpolate|conv(?!ert)|pool|grid_sampler|ctc_loss|im2col|col2im",
}
# These builtins launch nothing, and models call many of them very often. They are not ops.
_LAUNCH_NOTHING = re.compile(
    r"(size|dim|ndimension|numel|nelement|stride|storage_offset|element_size|data_ptr|get_device"
    r"|view|view_as|view_as_(real|complex)|real|imag|t_?|transpose_?|permute|(un)?squeeze_?|expand"
    r"|expand_as|detach_?|as_strided_?|as_subclass|select|narrow|unbind|split|split_with_sizes"
    r"|chunk|requires_grad_|retain_grad|resize_|resize_as_|set_|swap(axes|dims)_|new|numpy"
    r"|from_numpy|frombuffer|from_file|apply_|map2?_|record_stream|pin_memory|untyped_storage"
    r"|_?storage|has_names|rename_?|result_type|promote_types|can_cast|empty_.*|new_empty.*|range"
    r"|_?values|_?indices|_nnz|sparse_dim|dense_dim|_base|_parse_to|_neg_view|_coalesced_"
    r"|_?is_(?!coalesced).*|sym_.*|_sym_.*|_functional.*|_(to|from)_functional.*|_make_.*"
    r"|_(un)?pack_dual|_has_.*|_use_.*|_assert.*|_enable.*|_disable.*|_sync|_view_func.*"
    r"|_rev_view_func.*|_fix_weakref|_clear_.*|_nested_get.*|_(add|remove)_batch_dim|_dtensor.*)$"
)
# Rerouting a collective would desynchronise the ranks. The rest launch nothing of their own.
_LEFT_ALONE = ("c10d", "_c10d", "_dtensor", "symm_mem", "fsdp", "profiler", "prim::", "inductor")
# The norms that take (input, weight, bias, running_mean, running_var, is_training, ...).
_NORMS = re.compile(r"(native_|cudnn_)?(batch|instance)_norm$")
_ARGUMENT = re.compile(r"(?:\([^)]*\)|\[[^]]*\]|[^,])+")


@functools.lru_cache(maxsize=None)
def facts_of(name: str) -> Facts:
    return Facts(**{fact: bool(re.search(pattern, name)) for fact, pattern in _TABLE.items()})


def is_op_name(name: str) -> bool:
    """Return whether a function, a method or an operator of torch's is reported under this name."""
    return is_function_name(name) or name in map(op_name, OPERATOR_METHODS)


def launches_nothing(builtin_name: str) -> bool:
    return bool(_LAUNCH_NOTHING.match(builtin_name))


def is_left_alone(qualified: str) -> bool:
    return qualified.startswith(_LEFT_ALONE)


class Argument(NamedTuple):
    """One argument in an op's schema."""

    kind: str  # Such as "bool", "int[2]" or "Tensor(a!)".
    name: str
    is_positional: bool


def arguments_of(qualified: str) -> Iterator[List[Argument]]:
    """Yield the arguments of each of the op's overloads."""
    for schema in schemas(qualified):
        listed = schema[schema.index("(") + 1 : schema.rindex(") -> ")]
        arguments, is_positional = [], True
        for text in _ARGUMENT.findall(listed):
            kind, _, name = text.strip().partition("=")[0].rpartition(" ")
            if name == "*":
                is_positional = False
            else:
                arguments.append(Argument(kind, name, is_positional))
        yield arguments


def has_backward_op(qualified: str) -> bool:
    """Return whether an op's backward step is an op too, that torch 2 shows us."""
    namespace, _, name = qualified.partition("::")
    return bool(schemas(f"aten::{name}_backward") or schemas(f"{namespace}::_{name}_backward"))


class Outputs(NamedTuple):
    """The arguments that some overload of an op writes to."""

    places: FrozenSet[int]  # Of those that can be given by position.
    names: FrozenSet[str]


@functools.lru_cache(maxsize=None)
def outputs_of(qualified: str) -> Outputs:
    """Return what the op's schemas mark as written, and torch_scatter's unmarked optional `out`."""
    is_scatter = qualified.startswith("torch_scatter::")
    places, names = set(), set()
    for arguments in arguments_of(qualified):
        for place, (kind, name, is_positional) in enumerate(arguments):
            if (kind.startswith("Tensor") and "!" in kind) or (is_scatter and kind == "Tensor?"):
                names.add(name)
                if is_positional:
                    places.add(place)
    return Outputs(frozenset(places), frozenset(names))


def may_write(qualified: str, name: str, kwargs: Dict[str, Any]) -> bool:
    """Return whether a call of one of torch's ops may change an argument. When in doubt, it may."""
    facts, outputs = facts_of(name), outputs_of(qualified)
    if facts.is_in_place or facts.keeps_statistics or outputs.places:
        return True
    return any(kwargs[key] is not None for key in kwargs if key == "out" or key in outputs.names)


def written_by(name: str, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> List[torch.Tensor]:
    """Return the tensors that a call of one of torch's ops is sure to write to."""
    if facts_of(name).is_in_place:
        return containers.tensors(args[:1])
    if _NORMS.match(name) and len(args) > 5 and args[5]:
        return containers.tensors(args[3:5])
    return containers.tensors(kwargs.get("out"))
