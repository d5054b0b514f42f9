"""What a user's type checker sees."""

from ..support import ROOT, needs, python, write


@needs("mypy")
def test_mistakes_in_options_and_results_are_found(tmp_path):
    path = write(
        tmp_path / "user.py",
        """
        import re, fallbackguard
        def double(x: int) -> int: return 2 * x
        with fallbackguard.enabled(force=["radius"], also=["oom", re.compile("x")], prefer="gpu"):
            record: fallbackguard.Record = fallbackguard.report()[0]
        fallbackguard.enabled(prefr="gpu")  # wrong
        fallbackguard.enable(prefer="gpus")  # wrong
        fallbackguard.guard(double, strict="no")  # wrong
        fallbackguard.guard(force=True)(double)("2")  # wrong
        record.cals  # wrong
        with fallbackguard.enabled() as scope:
            report: fallbackguard.Report = scope.report()
            scope.reprot()  # wrong
        """,
    )
    # torch is skipped only to save time: `.ci/run` checks the package against it.
    settings = write(tmp_path / "mypy.ini", "[mypy]\n[mypy-torch.*]\nfollow_imports = skip\n")
    flags = ("--config-file", settings, "--follow-imports=silent", "--cache-dir", tmp_path / "c")
    found = python("-m", "mypy", *flags, path, MYPYPATH=ROOT).stdout.splitlines()
    with open(path) as file:
        wrong = {number for number, line in enumerate(file, 1) if "# wrong" in line}
    assert {int(line.split(":")[1]) for line in found if ": error:" in line} == wrong, found
