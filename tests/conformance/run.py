"""python -m tests.conformance [--samples N] [--workers N] [--json FILE] [ENTRY ...]"""

import argparse
import collections
import functools
import json
import multiprocessing
import time
import warnings

DTYPES = ("float32", "float16", "bfloat16", "int64")


def run_entry(name, samples, dtypes=DTYPES, forms=""):
    """(entry, dtype, form, outcome, how it was refused, detail) for each case with a rescue."""
    import torch
    from loguru import logger

    import fallbackguard

    from .cases import cases_of
    from .judge import judge

    device, rows = fallbackguard.testing.device(), []
    torch._C._set_cudnn_allow_tf32(False)  # The database freezes the public switch.
    logger.disable("fallbackguard")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for number, case in enumerate(cases_of(name, device, dtypes, samples)):
                if number % 3 == 0:  # Some cases meet a first failure, and some a decision.
                    fallbackguard.reset()
                verdict = judge(case) if forms in case.form else None
                if verdict:
                    rows.append((name, str(case.dtype)[6:], case.form, *verdict))
    finally:
        logger.enable("fallbackguard")
    return rows


def _in_worker(task, samples, forms):
    import traceback

    import torch

    torch.set_num_threads(1)
    name, dtype = task
    try:
        return run_entry(name, samples, [dtype], forms)
    except Exception:
        return [(name, "", "", "wrong", "", "the harness failed: " + traceback.format_exc()[-500:])]


def _entry_names():
    from .cases import ENTRIES

    return list(ENTRIES)


def summarise(rows):
    for title, modules in (("op_db", False), ("module_db", True)):
        part = [row for row in rows if row[0].startswith("module ") == modules]
        driver = [row for row in part if row[4].startswith("driver")]
        print(f"{title}: {len({r[0] for r in part})} entries, {len(part)} cases", end="; ")
        print(f"refused by the driver: {len({r[0] for r in driver})} entries, {len(driver)} cases")
        print("  ", dict(collections.Counter(row[3] for row in part)))
    for title, narrowed in (("substitutes", False), ("narrowed kernels", True)):
        part = [row for row in rows if row[2].startswith("narrowed") == narrowed]
        print(f"{title}:", dict(collections.Counter(op for r in part for op in r[4].split()[1:])))
    exceptions = collections.defaultdict(collections.Counter)
    for name, _, _, outcome, _, detail in rows:
        if outcome != "equal":
            exceptions[f"valid, {detail}" if outcome == "valid" else outcome][name] += 1
    for kind, names in sorted(exceptions.items()):
        print(f"{kind}: {sum(names.values())} cases in", ", ".join(sorted(names)))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("entries", nargs="*")
    parser.add_argument("--samples", type=int, default=0, help="for each entry and dtype (0: all)")
    parser.add_argument("--forms", default="", help="only forms with these words: substitute")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--minutes", type=float, default=600, help="give up after this long")
    parser.add_argument("--json", help="write every case's outcome there")
    given = parser.parse_args()
    deadline, rows, finished = time.time() + 60 * given.minutes, [], 0
    with multiprocessing.get_context("spawn").Pool(given.workers) as pool:
        names = given.entries or pool.apply(_entry_names)
        tasks = [(name, dtype) for name in names for dtype in DTYPES]
        work = functools.partial(_in_worker, samples=given.samples, forms=given.forms)
        results = pool.imap_unordered(work, tasks)
        try:
            for _ in tasks:
                rows += results.next(max(0, deadline - time.time()))
                finished += 1
        except multiprocessing.TimeoutError:
            print(f"Out of time: only {finished} of {len(tasks)} tasks finished.")
    if given.json:
        with open(given.json, "w") as file:
            json.dump(rows, file)
    summarise(rows)
    return finished < len(tasks) or any(row[3] == "wrong" for row in rows)
