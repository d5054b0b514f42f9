"""Finding a kernel's PTX, and whether the kernel, once recompiled, would do the same job."""

import ctypes
import functools
import re
import sys
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

from . import lambdas
from .binary import Image, runs_on

_NAME = r"[A-Za-z_$][\w$]*"
_COMMENT = re.compile(r'//[^\n"]*$', re.MULTILINE)  # A file's name in quotes may have "//" too.
# The head of a kernel (`.entry`) or a device function (`.func`). The groups are its kind and name.
_FUNCTION = re.compile(
    rf"^[ \t]*(?:\.\w+\s+)*?\.(entry|func)\s*(?:\.attribute\(.*\)\s*)?(?:\([^)]*\)\s*)?({_NAME})",
    re.MULTILINE,
)
# The declaration of a variable that outlives a launch. The group is its name.
_VARIABLE = re.compile(
    rf"^[ \t]*(?:\.\w+[ \t]+)*?\.(?:global|const|tex)\s[^;=\n]*?(?<![.\w$])({_NAME})\s*[\[=;]",
    re.MULTILINE,
)
# Tables that nothing writes to: the compiler's strings, those of `sin` and its kin, and cuRAND's.
_READ_ONLY = re.compile(
    r"\$str|__unnamed_\d|__cudart_|__const_\$"
    r"|(precalc_xorwow(_offset)?_matrix|mrg32k3aM[12](SubSeq|Seq)?|__cr_lgamma_table)$"
)
_SECTION = re.compile(r"^[ \t]*\.section\s", re.MULTILINE)  # Sections come last, for debuggers.
# An instruction that may write to global memory.
_WRITES = re.compile(r"\b(st|atom|red)\.(?!param|local|shared)")
# A register, an instruction or a directive that depends on the cluster which a block is in.
_USES_CLUSTERS = re.compile(
    r"[%.:](n|explicit|is_explicit_)?cluster|\b(mapa|getctarank|clusterlaunchcontrol)\.|group::2"
)
# The number in a label or a stack frame's name, which depends on the function's place in its file.
_PLACE_IN_FILE = r"(?<=BB)\d+(?=_)|(?<=__local_depot)\d+"
_TENSOR_CORES = 70  # From this architecture on, a kernel often has a body for each architecture.
_ALWAYS_THERE = {"vprintf", "__assertfail", "malloc", "free"}  # Functions that the driver supplies.


class CannotRelaunch(Exception):
    """A kernel cannot be relaunched. The message says why."""


@functools.lru_cache(maxsize=None)
def demangled(name: str) -> str:
    """Return a C++ symbol as its source spells it. Any other name is returned unchanged."""
    if not name.startswith("_Z") or sys.platform != "linux":
        return name
    demangle = ctypes.CDLL("libstdc++.so.6").__cxa_demangle
    demangle.restype = ctypes.c_void_p
    text = demangle(name.encode(), None, None, None)
    if text is None:
        return name
    try:
        return ctypes.string_at(text).decode(errors="replace")
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))


@functools.lru_cache(maxsize=None)
def short_name(name: str) -> str:
    """Strip a kernel's name of its namespace, template and parameters, as in `radius_kernel`."""
    text = demangled(name).replace("(anonymous namespace)", "")
    removed = 1
    while removed:  # Each round removes the innermost template arguments.
        text, removed = re.subn(r"<[^<>]*>", "", text)
    return re.split(r"::| ", text.partition("(")[0].strip())[-1] or name


class Module:
    """The PTX of one source file."""

    def __init__(self, text: str) -> None:
        code = self.text = _COMMENT.sub("", text)
        self.kernels: Dict[str, str] = {}  # By demangled name, which the host's symbol shares.
        self._variables = {n for n in _VARIABLE.findall(code) if not _READ_ONLY.match(n)}
        self._bodies: Dict[str, str] = {}
        self._declared: Set[str] = set()
        self._spans: Dict[str, Tuple[int, int]] = {}  # Where each kernel is in `text`.
        heads, section = list(_FUNCTION.finditer(code)), _SECTION.search(code)
        ends = [head.start() for head in heads[1:]] + [section.start() if section else len(code)]
        for head, end in zip(heads, ends):
            kind, name = head.groups()
            body = code[head.end() : end]
            self._declared.add(name)
            if re.match(r"[^;{]*{", body):  # A mere declaration reaches a semicolon first.
                self._bodies[name] = body[: body.rfind("\n}")] if "\n}" in body else body
                if kind == "entry":
                    self.kernels[demangled(name)] = name
                    self._spans[name] = (head.start(), head.end() + len(self._bodies[name]) + 2)

    def text_for(self, kernel: str) -> str:
        """Return the PTX without the other kernels, hundreds of which take a minute to compile."""
        kept, place = [], 0
        for name, (start, end) in self._spans.items():
            if name != kernel:
                kept.append(self.text[place:start])
                place = end
        text = "".join(kept) + self.text[place:]
        # A table, a launch from the GPU or a debugger's section may name one of the others.
        others = self._spans.keys() - {kernel}
        is_whole = ".debug_info" not in text and others.isdisjoint(re.findall(_NAME, text))
        return text if is_whole else self.text

    def code_of(self, kernel: str) -> Tuple[str, ...]:
        """Return the code of a kernel and of all that it calls.

        Raise `CannotRelaunch` if a recompiled kernel could act differently from the original.
        """
        reached: List[str] = [kernel]
        for name in reached:  # The list grows as calls are found.
            body = self._bodies[name]
            words = set(re.findall(_NAME, body))
            shared = sorted(words & self._variables)
            if shared:
                raise CannotRelaunch(
                    f"it may share the variable {demangled(shared[0])} with other code"
                )
            if re.search(r"\.callprototype|\.calltargets", body):
                raise CannotRelaunch("it calls a function through a pointer")
            for called in sorted((words & self._declared) - _ALWAYS_THERE - set(reached)):
                if called not in self._bodies:
                    raise CannotRelaunch(f"it calls {demangled(called)}, which is in another file")
                reached.append(called)
        return tuple(re.sub(_PLACE_IN_FILE, "", self._bodies[name]) for name in reached)


class Source(NamedTuple):
    """The PTX that a kernel can be compiled from."""

    module: Module
    name: str  # The kernel's, in that module.


def _require_same_job(source: Source, architecture: int, compiled_for: int) -> None:
    """Raise `CannotRelaunch` if PTX for this architecture may do another job than the refused code.

    Code under `#if __CUDA_ARCH__` may be missing from older PTX. A kernel that writes nothing has
    probably lost its body in that way.
    """
    code = "".join(source.module.code_of(source.name))
    if architecture < compiled_for and (compiled_for >= _TENSOR_CORES or not _WRITES.search(code)):
        raise CannotRelaunch(
            f"its PTX is for sm_{architecture}, and may lack what sm_{compiled_for} runs"
        )
    # cudaFuncSetAttribute can change a cluster's size at any time, unless the source has fixed it.
    if _USES_CLUSTERS.search(code) and ".reqnctapercluster" not in code:
        raise CannotRelaunch("it uses clusters, and has no __cluster_dims__ to give their size")


def _refused_suffixes(images: Sequence[Image], source: int, compiled_for: int) -> Set[str]:
    """Return each suffix that the target of a source file's refused code may have.

    Of the images that the GPU runs, the driver takes machine code before PTX. CUDA does not say
    whether it then took sm_90 or sm_90a.
    """
    possible = [i for i in images if i.source == source and i.architecture >= compiled_for]
    machine_code = [image for image in possible if not image.is_ptx]
    return {image.suffix for image in machine_code or possible} or {""}


def _sources_in(
    images: Iterable[Image], kernel: str, lambda_kernels: Sequence[str]
) -> List[Tuple[Source, Image]]:
    """Find the kernel in each image of PTX that has it."""
    found = []
    for image in images:
        text = image.text()
        if short_name(kernel) not in text:  # Searching is much quicker than parsing.
            continue
        module = Module(text)
        name: Optional[str] = demangled(kernel)
        if lambdas.HOST_MARK in kernel:
            on_host = map(demangled, lambda_kernels)
            name = lambdas.device_name(demangled(kernel), on_host, module.kernels)
        if name is not None and name in module.kernels:
            found.append((Source(module, module.kernels[name]), image))
    return [(source, image) for source, image in found if source.name == kernel] or found


def find(
    images: Iterable[Image],
    kernel: str,
    capability: int,
    compiled_for: int,
    lambda_kernels: Sequence[str] = (),
) -> Source:
    """Find a kernel's PTX by its mangled name, for this GPU, or raise `CannotRelaunch`.

    `compiled_for` is the architecture that the refused code's source saw in `__CUDA_ARCH__`.
    For a kernel that is templated on a lambda, `lambda_kernels` has all such names of the library.
    """
    usable = [image for image in images if runs_on(image.target, capability)]
    usable.sort(key=lambda image: image.architecture)
    newest = {  # A later architecture replaces an earlier one.
        (image.source, image.suffix): image
        for image in usable
        if image.is_ptx and image.architecture <= compiled_for
    }
    if not newest:
        raise CannotRelaunch("the library has no PTX for this GPU")
    found = _sources_in(newest.values(), kernel, lambda_kernels)
    if not found:
        raise CannotRelaunch("the library has no PTX for this kernel")
    by_file_and_suffix = {(image.source, image.suffix): (source, image) for source, image in found}
    matching = []
    for file in sorted({image.source for _, image in found}):
        for suffix in sorted(_refused_suffixes(usable, file, compiled_for)):
            if (file, suffix) not in by_file_and_suffix:
                raise CannotRelaunch(
                    f"it is built for sm_{compiled_for}{suffix}, and has no PTX for that target"
                )
            matching.append(by_file_and_suffix[file, suffix])
    if len({source.module.code_of(source.name) for source, _ in matching}) > 1:
        targets = " and ".join(sorted({image.target for _, image in matching}))
        raise CannotRelaunch(f"the library has several kernels of this name, for {targets}")
    for source, image in matching:
        _require_same_job(source, image.architecture, compiled_for)
    return matching[0][0]
