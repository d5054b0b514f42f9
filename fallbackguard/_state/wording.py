"""Naming a call's arguments for a decisions file, which people read and edit."""

import contextlib
import inspect
from typing import Optional

from .._model import facts
from .._model.calls import Key
from .._model.ops import Function, Op
from .store import LAYOUTS, EntryKey


def _name_in_signature(fn: Function, place: int) -> Optional[str]:
    with contextlib.suppress(TypeError, ValueError, IndexError):  # A builtin may have no signature.
        parameter = list(inspect.signature(fn).parameters.values())[place]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            return parameter.name
    return None


def _name_in_schemas(qualified: str, place: int, value: str) -> Optional[str]:
    """The name of an argument, if the overloads that could take its value agree on one."""
    candidates = []
    for arguments in facts.arguments_of(qualified):
        takes_tensors = any("Tensor" in each.kind for each in arguments)  # Others are for scripts.
        if takes_tensors and place < len(arguments) and arguments[place].is_positional:
            candidates.append(arguments[place])
    if value in ("True", "False"):
        fitting = [each for each in candidates if each.kind.startswith("bool")]
    elif value.startswith("torch."):
        fitting = [each for each in candidates if "dtype" in each.name]
    else:
        fitting = [each for each in candidates if each.kind.startswith("str")]
    names = {each.name for each in fitting}
    return names.pop() if len(names) == 1 else None


def _argument_name(op: Optional[Op], index: int, value: str) -> str:
    """Name a positional argument: "align_corners" or, if it has no name, "args[2]"."""
    if (
        op is not None and op.forward is not None
    ):  # A backward step gets its forward op's arguments.
        op = op.forward
    name = None
    if op is not None and op.runs_users_code:
        name = _name_in_signature(op.native, index)
    elif op is not None:
        name = _name_in_schemas(op.qualified, index, value)
    return name or f"args[{index}]"


def wording_of(key: Key, op: Optional[Op]) -> EntryKey:
    """Describe a call with this key as a decisions file does. A kernel's key has no op."""
    options, positions = set(), set()
    for option in key.options.difference(LAYOUTS):
        index, _, value = option.partition("=")
        if index.isdecimal():
            option = f"{_argument_name(op, int(index), value)}={value}"
            positions.add((int(index), option))
        options.add(option)
    layout = "".join(key.options.intersection(LAYOUTS))
    return EntryKey(key.op, key.dtype, frozenset(options), layout, frozenset(positions))
