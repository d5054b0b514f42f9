"""The PTX name of a kernel that is templated on a device lambda.

Before CUDA 12.3 only the host's symbol names a kernel, and nvcc spells the lambda otherwise there:

    host    each<__nv_dl_wrapper_t<__nv_dl_tag<void (*)(int), &(run(int)), 2u>, int> >(...)
    device  each<run(int)::{lambda()#2}::operator()() const::{lambda(int)#1}>(...)

Both tell which function the lambda is written in, and both number its lambdas in the source's
order, though not with the same numbers. So the host's nth is the device's nth.
"""

import re
from typing import Iterable, List, NamedTuple, Optional, Tuple

HOST_MARK = "__nv_dl_tag"
_HOST_TYPES = ("__nv_dl_wrapper_t<", "__nv_hdl_wrapper_t<")
_DEVICE_MARK = "::{lambda"
_FILE_PREFIX = re.compile(r"_INTERNAL_\w+::")  # The device's namespace for static functions.


class _Parts(NamedTuple):
    """A kernel's demangled name, taken apart."""

    rest: Tuple[str, ...]  # The template's name and its arguments, with "" for the lambda.
    function: str  # The function that the lambda is written in.
    numbers: Tuple[int, ...]
    nesting: str = ""  # The device's lambdas, without their numbers.


def _split_template(text: str) -> List[str]:
    """Return the name before the first "<", and then each argument of that template."""
    name, _, inside = text.partition("<")
    parts, depth = [name, ""], 0
    for character in inside:
        if character == ">" and depth == 0:
            break
        if character == "," and depth == 0:
            parts.append("")
            continue
        depth += (character in "<({[") - (character in ">)}]")
        parts[-1] += character
    return [part.strip() for part in parts]


def _take_lambda(name: str, mark: str) -> Tuple[Tuple[str, ...], str]:
    """Split a name into its `rest` and its lambda, which is "" unless one argument has the mark."""
    parts = _split_template(name)
    marked = [part for part in parts if mark in part]
    rest = tuple("" if mark in part else part for part in parts)
    return rest, marked[0] if len(marked) == 1 else ""


def _on_host(name: str) -> Optional[_Parts]:
    rest, wrapper = _take_lambda(name, HOST_MARK)
    if not wrapper.startswith(_HOST_TYPES):
        return None
    tag = _split_template(wrapper[wrapper.index(HOST_MARK) :])
    found = re.fullmatch(r"&(?:\((.*)\)|(.*)), (\d+)u", ", ".join(tag[2:]))
    if found is None:
        return None
    return _Parts(rest, found.group(1) or found.group(2), (int(found.group(3)),))


def _on_device(name: str) -> Optional[_Parts]:
    rest, closure = _take_lambda(_FILE_PREFIX.sub("", name), _DEVICE_MARK)
    if not closure.endswith("}"):
        return None
    function, _, nesting = closure.partition(_DEVICE_MARK)
    numbers = tuple(map(int, re.findall(r"#(\d+)", nesting)))
    return _Parts(rest, function, numbers, re.sub(r"#\d+", "", nesting))


def _is_same_function(host: str, device: str) -> bool:
    """Whether the host's and the device's spellings name the same function.

    The host adds a template's result type, and drops the parameters of a function in a namespace.
    """
    return host == device or host.endswith(f" {device}") or device.startswith(f"{host}(")


def device_name(kernel: str, on_host: Iterable[str], on_device: Iterable[str]) -> Optional[str]:
    """Return the device's name for a kernel that the host names, or None if there is any doubt.

    `on_host` has every name of the library's with `HOST_MARK`. All names are demangled.
    """
    wanted = _on_host(kernel)
    if wanted is None:
        return None
    hosts = filter(None, map(_on_host, set(on_host)))
    numbers = sorted(each.numbers for each in hosts if each[:2] == wanted[:2])
    candidates = []
    for name in on_device:
        parts = _on_device(name)
        if parts is not None and parts.rest == wanted.rest:
            if _is_same_function(wanted.function, parts.function):
                candidates.append((parts, name))
    # The device numbers each signature of lambda by itself, so only equal ones have an order.
    has_order = len({(parts.function, parts.nesting) for parts, _ in candidates}) == 1
    if not has_order or len(candidates) != len(numbers) or numbers.count(wanted.numbers) != 1:
        return None
    return sorted(candidates)[numbers.index(wanted.numbers)][1]
