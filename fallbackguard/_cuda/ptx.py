"""Finding a kernel's PTX, and whether a second copy of it would do the same job."""

import ctypes
import functools
import re
from typing import Dict, Iterable, List, NamedTuple, Set, Tuple

from .binary import Image

_NAME = r"[A-Za-z_$][\w$]*"
_COMMENT = re.compile(r"//[^\n]*")
_FUNCTION = re.compile(
    rf"^[ \t]*(?:\.\w+\s+)*?\.(entry|func)\s*(?:\.attribute\(.*\)\s*)?(?:\([^)]*\)\s*)?({_NAME})",
    re.MULTILINE,
)
_VARIABLE = re.compile(
    rf"^[ \t]*(?:\.\w+[ \t]+)*?\.(?:global|const|tex)\s[^;=\n]*?(?<![.\w$])({_NAME})\s*[\[=;]",
    re.MULTILINE,
)
# The compiler's own read-only tables: strings, and the constants of `sin` and its kin.
_READ_ONLY = re.compile(r"\$str|__unnamed_\d|__cudart_|__const_\$")
_WRITES = re.compile(r"\b(st|atom|red)\.(?!param|local|shared)")
_TENSOR_CORES = 70  # From here on, a kernel often has a body for each architecture.
_ALWAYS_THERE = {"vprintf", "__assertfail", "malloc", "free"}


class Unfit(Exception):
    """The message says why a kernel is not relaunched."""


@functools.lru_cache(maxsize=None)
def demangled(name: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6").__cxa_demangle
    demangle.restype = ctypes.c_void_p
    text = demangle(name.encode(), None, None, None) if name.startswith("_Z") else None
    try:
        return ctypes.string_at(text).decode(errors="replace") if text else name
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))


@functools.lru_cache(maxsize=None)
def short_name(name: str) -> str:
    """`radius_kernel`, from a name with namespaces, a template and parameters."""
    text, count = demangled(name).replace("(anonymous namespace)", ""), 1
    while count:
        text, count = re.subn(r"<[^<>]*>", "", text)
    return re.split(r"::| ", text.partition("(")[0].strip())[-1] or name


class Module:
    """The PTX of one source file."""

    def __init__(self, text: str) -> None:
        self.text, code = text, _COMMENT.sub("", text)
        self.kernels: Dict[str, str] = {}  # By demangled name, which the host's symbol shares.
        self._variables = {n for n in _VARIABLE.findall(code) if not _READ_ONLY.match(n)}
        self._bodies: Dict[str, str] = {}
        self._declared: Set[str] = set()
        heads = list(_FUNCTION.finditer(code))
        for head, end in zip(heads, [*(each.start() for each in heads[1:]), len(code)]):
            (kind, name), body = head.groups(), code[head.end() : end]
            self._declared.add(name)
            if re.match(r"[^;{]*{", body):
                self._bodies[name] = body[: body.rfind("\n}")] if "\n}" in body else body
                if kind == "entry":
                    self.kernels[demangled(name)] = name

    def code_of(self, kernel: str) -> Tuple[str, ...]:
        """Its code and that of what it calls. It raises if a copy could differ from the first."""
        reached: List[str] = [kernel]
        for name in reached:
            body = self._bodies[name]
            words = set(re.findall(_NAME, body))
            shared = sorted(words & self._variables)
            if shared:
                raise Unfit(f"it may share the variable {demangled(shared[0])} with other code")
            if re.search(r"\.callprototype|\.calltargets", body):
                raise Unfit("it calls a function through a pointer")
            for called in sorted(words & self._declared - _ALWAYS_THERE - set(reached)):
                if called not in self._bodies:
                    raise Unfit(f"it calls {demangled(called)}, which is in another file")
                reached.append(called)
        # Labels and stack frames are numbered through the file.
        numbered = r"(?<=BB)\d+(?=_)|(?<=__local_depot)\d+"
        return tuple(re.sub(numbered, "", self._bodies[name]) for name in reached)


class Source(NamedTuple):
    module: Module
    name: str  # The kernel's, in that module.


def _require_recent(source: Source, architecture: int, compiled_for: int) -> None:
    """Code under `#if __CUDA_ARCH__` may be missing from PTX older than what was refused."""
    writes = any(_WRITES.search(body) for body in source.module.code_of(source.name))
    if architecture < compiled_for and (compiled_for >= _TENSOR_CORES or not writes):
        raise Unfit(f"its PTX is for sm_{architecture}, and may lack what sm_{compiled_for} runs")


def find(images: Iterable[Image], kernel: str, capability: int) -> Source:
    usable = sorted(
        (i for i in images if i.architecture <= capability), key=lambda i: i.architecture
    )
    newest = {image.source: image for image in usable if image.is_ptx}
    if not newest:
        raise Unfit("the library has no PTX for this GPU")
    native = (i for i in usable if not i.is_ptx and i.architecture // 10 == capability // 10)
    compiled_for = {image.source: image.architecture for image in native}
    found = []
    for image in newest.values():
        text = image.text()
        module = Module(text if short_name(kernel) in text else "")
        if demangled(kernel) in module.kernels:
            found.append((Source(module, module.kernels[demangled(kernel)]), image))
    found = [each for each in found if each[0].name == kernel] or found
    if not found:
        raise Unfit("the library has no PTX for this kernel")
    if len({source.module.code_of(source.name) for source, _ in found}) > 1:
        raise Unfit("the library has several kernels of this name")
    source, image = found[0]
    _require_recent(source, image.architecture, compiled_for.get(image.source, 0))
    return source
