"""Parsing the command line."""

import argparse
import importlib
import os
import sys
from typing import Any, List, Optional

from .. import __version__
from .._model.options import PREFIX, Options, from_environment, switched_off


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fallbackguard", description="Rescue PyTorch ops whose CUDA kernels cannot launch."
    )
    parser.add_argument("--version", action="version", version=f"fallbackguard {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="{run,doctor}")

    run = commands.add_parser(
        "run",
        help="run a script, unedited, with every op guarded",
        usage="fallbackguard run [options] (script.py | -m module) [arguments]",
        allow_abbrev=False,
    )
    run.add_argument("--force", action="append", metavar="OPS", help="never try these on the GPU")
    run.add_argument("--exclude", action="append", metavar="OPS", help="never rescue these")
    run.add_argument(
        "--strict", action="store_const", const="1", help="raise on any unlisted rescue"
    )
    run.add_argument("--no-strict", dest="strict", action="store_const", const="0", help="do not")
    run.add_argument(
        "--also", action="append", metavar="KINDS", help="oom, no_kernel, launch_config or /regex/"
    )
    run.add_argument(
        "--prefer", metavar="ROUTE", help="gpu: relaunch, or a stand-in, before the CPU"
    )
    run.add_argument("--decisions", metavar="FILE", help="keep decisions in this file")
    run.add_argument("--report", metavar="FILE", help="keep the report there too, as JSON")
    run.add_argument("--preload", metavar="FILE", help="run this Python file first, to set guards")
    run.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    doctor = commands.add_parser("doctor", help="check which known kernels fail on this board")
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    doctor.add_argument("--save", metavar="FILE", help="add what failed to this decisions file")
    return parser


def _run(parser: argparse.ArgumentParser, given: Any, argv: List[str]) -> None:
    from . import report_file, run

    # argparse drops a "--" from the remainder, so take the script's words from argv itself.
    ours = 1
    takes_value = (
        "--force",
        "--exclude",
        "--also",
        "--prefer",
        "--decisions",
        "--report",
        "--preload",
    )
    while ours < len(argv) and argv[ours].startswith("--") and argv[ours] != "--":
        ours += 2 if argv[ours] in takes_value else 1
    command = argv[ours + 1 :] if argv[ours : ours + 1] == ["--"] else argv[ours:]
    if command in ([], ["-m"]):
        parser.error("run needs a script, or -m and a module")

    # A flag is its variable, which is also how it reaches child processes.
    for option in Options._fields:
        value = getattr(given, option)
        if value is not None:
            os.environ[PREFIX + option.upper()] = (
                ",".join(value) if isinstance(value, list) else value
            )
    report = given.report and os.path.abspath(given.report)
    if report and (os.path.isdir(report) or not os.access(os.path.dirname(report), os.W_OK)):
        parser.error(f"cannot write the report to {report}")
    try:
        decisions, off = from_environment().decisions, switched_off()
    except ValueError as error:
        parser.error(str(error))
    if decisions:  # The script may change directory.
        os.environ[PREFIX + "DECISIONS"] = decisions
    others = {
        "the decisions file": decisions,
        "the preloaded file": given.preload,
        "the script": command[0],
    }
    for name, other in others.items() if report else ():
        if report_file.is_same_file(report, other):
            parser.error(f"--report would overwrite {name}")
    if report and os.path.exists(report) and os.path.realpath(report).endswith(".py"):
        parser.error(f"--report would overwrite the Python file {report}")
    if report and report_file.holds_decisions(report):
        parser.error("--report would overwrite a decisions file")
    if given.preload is not None and not os.path.isfile(given.preload):
        parser.error(f"--preload takes a Python file, and {given.preload!r} is none")
    if not off:
        run.prepare(report, given.preload and os.path.abspath(given.preload), command)
    os.execv(sys.executable, [sys.executable, *command])


def main(argv: Optional[List[str]] = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    given = parser.parse_args(argv)
    if given.command == "run":
        _run(parser, given, argv)
    if given.command == "doctor":
        try:
            importlib.import_module("torch")
        except Exception as error:
            print(
                f"fallbackguard doctor: torch does not import in {sys.executable} ({error}).\n"
                "Install it first. On a Jetson, take NVIDIA's wheel for your JetPack.",
                file=sys.stderr,
            )
            return 1
        from . import doctor

        return doctor.main(given.json, given.save)
    parser.print_help(sys.stderr)
    return 2
