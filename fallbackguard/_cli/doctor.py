"""`fallbackguard doctor`, which describes the board and tries the kernels known to fail."""

import collections
import json
import os
import sys
from typing import Any, Dict, Iterator, List, Optional, Tuple

import torch

from .._core.options import PREFIX
from .._report import decision_file
from .._report.report_table import wrapped
from . import board, checkup
from .advice import cure, lacked_memory
from .checkup import Finding
from .probes import PROBES

_MOST_NAMED = 12
FAILED = ("refused", "silent", "error", "crashed")
# The keys say whether an extension can be hooked, and whether its kernels can be relaunched.
_ABILITIES = {
    (False, False): "cannot be hooked on this system",
    (True, False): "can be hooked, but not relaunched, since no PTX for this GPU was found in it",
    (True, True): "can be hooked and relaunched",
}
_MEANINGS = {
    "refused": "cannot launch",
    "silent": "fails silently, and returns garbage",
    "error": "raises",
    "crashed": "ends the process",
}


def try_kernels(device: torch.device, facts: Dict[str, Any]) -> List[Finding]:
    """Run the probes of every installed package, and show the progress on stderr."""
    found_here = {name for name, package in facts["packages"].items() if package["version"]}
    found_here |= {each["package"] for each in facts.get("extensions", ())} - set(facts["packages"])
    probes = [probe for probe in PROBES if probe.package in found_here]
    findings = []
    for number, probe in enumerate(probes, 1):
        print(f"[{number}/{len(probes)}] {probe.kernel} ... ", end="", file=sys.stderr, flush=True)
        found = checkup.examine(probe, device)
        statuses = ", backward ".join(finding["status"] for finding in found)
        print(statuses or "absent", file=sys.stderr)
        for finding in found:
            finding["cure"] = cure(finding, facts) if finding["status"] in FAILED else None
        findings += found
    return findings


def _facts_text(facts: Dict[str, Any]) -> Iterator[str]:
    """Yield the lines that describe the board and its software."""
    if facts["l4t"]:
        yield f"Board: {facts['board']}, {facts['l4t']}"
    else:
        yield f"Board: {facts['board']}"
    gpu = facts["gpu"]
    if gpu is not None:
        yield f"GPU: {gpu['name']}, sm_{gpu['capability']}, {gpu['memory_mb']} MB"
        registers, threads = gpu["registers_per_block"], gpu["threads_per_block"]
        yield f"Limits of a block: {registers} registers, {threads} threads"
    yield f"Python {facts['python']}, CUDA {facts['cuda']}, fallbackguard {facts['fallbackguard']}"
    for name, package in facts["packages"].items():
        line = f"{name} {package['version'] or ''}"
        if package["fit"]:
            line += f": {package['fit']}"
        yield line
    counts: Dict[Tuple[str, bool, bool], int] = collections.Counter(
        (each["package"], each["watched"], each["relaunched"]) for each in facts["extensions"]
    )
    for (name, hooked, relaunched), count in sorted(counts.items()):
        libraries = f"{count} libraries" if count > 1 else "1 library"
        yield f"Extension {name} ({libraries}): {_ABILITIES[hooked, relaunched]}"
    yield from _heavy_text(facts)


def _heavy_text(facts: Dict[str, Any]) -> Iterator[str]:
    """Yield the lines that name each extension's kernels that are too heavy for a full block."""
    by_package = collections.defaultdict(list)
    for extension in facts["extensions"]:
        for heavy in extension["heavy_kernels"]:
            by_package[extension["package"], heavy["architecture"]].append(heavy)
    gpu = "this GPU" if facts["gpu"] else "a Nano"
    for (name, architecture), kernels in sorted(by_package.items()):
        kernels.sort(key=lambda heavy: -heavy["registers"])
        yield f"Kernels of {name} ({architecture}) that {gpu} refuses at 1024 threads:"
        for heavy in kernels[:_MOST_NAMED]:
            yield "  {kernel}: {registers} registers, at most {most_threads} threads".format(
                **heavy
            )
        if kernels[_MOST_NAMED:]:
            yield f"  and {len(kernels) - _MOST_NAMED} more, which --json lists"


def findings_text(findings: List[Finding]) -> Iterator[str]:
    """Yield the lines that give each failure with its rescue and its cure, and then a total."""
    failures = [finding for finding in findings if finding["status"] in FAILED]
    for finding in failures:
        yield ""
        calls = ", ".join([finding["op"], *finding["dtypes"]])
        yield from wrapped(f"{finding['kernel']} ({calls}) {_MEANINGS[finding['status']]}")
        yield from wrapped(finding["detail"], "  ")
        rescue = (
            finding["rescue"] or "fallbackguard.guard(fn, cpu=substitute, force=True) on its caller"
        )
        if finding["rescue"] or not lacked_memory(finding):
            yield from wrapped(f"Rescue: {rescue}", "  ")
        yield from wrapped(f"Cure: {finding['cure']}", "  ")
    yield ""
    for finding in findings:
        if finding["status"] == "untested":
            yield from wrapped(f"{finding['kernel']} was not tried: {finding['detail']}")
    tried = sum(finding["status"] != "untested" for finding in findings)
    yield f"{len(failures)} of {tried} kernel checks failed."


def save(path: str, findings: List[Finding]) -> int:
    """Add the findings' decisions to the file, and return how many distinct ones there were."""
    entries = {json.dumps(e): e for finding in findings for e in finding["decisions"]}
    decision_file.add(os.path.abspath(path), entries.values())
    return len(entries)


def main(as_json: bool, path: Optional[str]) -> int:
    """Examine the board, save the decisions if `path` is given, and return the exit status."""
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        del os.environ[name]  # The user's options must not change what we find.
    try:
        if path:
            decision_file.read(path)  # An unusable file must fail before minutes of work.
        facts = checkup.isolated(board.describe)
        if not as_json:
            lines = [line for text in _facts_text(facts) for line in wrapped(text)]
            print("\n".join(lines), flush=True)
        findings = try_kernels(torch.device("cuda", 0), facts) if facts["gpu"] else []
        if as_json:
            print(json.dumps(dict(facts, kernels=findings), indent=1))
        elif facts["gpu"]:
            print("\n".join(findings_text(findings)))
        if not facts["gpu"]:
            unsaved = ", and nothing was saved" if path else ""
            stream = sys.stderr if as_json else sys.stdout
            print(f"No GPU: torch sees no CUDA device. No kernel was tried{unsaved}.", file=stream)
        elif path:
            print(f"Saved {save(path, findings)} decisions in {path}.", file=sys.stderr)
    except (decision_file.UnusableFile, checkup.Died) as error:
        print(f"fallbackguard doctor: {error}", file=sys.stderr)
        return 1
    return 0
