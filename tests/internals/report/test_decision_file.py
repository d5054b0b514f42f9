"""Writing a decisions file: what a rewrite keeps, and writers that race or are killed."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from fallbackguard._report import decision_file

from ...behaviour.test_edited_files import with_field
from ...support import environment

WRITER = """
import os, sys
from fallbackguard._report.decision_file import add
for number in range(int(sys.argv[3])):
    op = "%s::%d" % (sys.argv[2], number)
    add(sys.argv[1], [dict(op=op, dtype="", options=[], reason="launch_resources", environment={})])
    os.write(1, op.encode() + b"\\n")
"""


def writer(path, name, count):
    command = [sys.executable, "-S", "-c", WRITER, str(path), str(name), str(count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, env=environment())


def stored(path):
    return {entry["op"] for entry in decision_file.read(str(path))["decisions"]}


def test_eight_writers_lose_nothing(tmp_path):
    writers = [writer(tmp_path / "d.json", name, 25) for name in range(8)]
    finished = {op for process in writers for op in process.communicate()[0].decode().split()}
    assert len(finished) == 200 and stored(tmp_path / "d.json") == finished


@pytest.mark.slow
def test_two_hundred_kills_in_mid_write_lose_nothing(tmp_path):
    path, finished, dice = tmp_path / "d.json", set(), random.Random(0)
    for name in range(200):
        process = writer(path, name, 10**6)  # It does nothing but write.
        first = process.stdout.readline()
        time.sleep(dice.uniform(0, 0.004))
        process.send_signal(signal.SIGKILL)
        finished.update((first + process.communicate()[0]).decode().split())
        assert process.returncode == -signal.SIGKILL and finished <= stored(path)
    assert len(finished) >= 200 and len(os.listdir(str(tmp_path))) <= 2


ENTRY = {"op": "a::b", "dtype": "c", "options": [], "reason": "no_kernel", "environment": {}}


def test_a_file_that_gains_no_entry_is_not_touched(tmp_path):
    path = tmp_path / "board.json"
    before = with_field("4.10").replace("[]", json.dumps([ENTRY])).encode("utf-16")
    path.write_bytes(before)
    decision_file.add(str(path), [ENTRY])
    assert path.read_bytes() == before


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("can_give_away", [True, False])
def test_a_rewrite_keeps_the_owner_and_mode(tmp_path, monkeypatch, can_give_away):
    path = tmp_path / "board.json"
    path.touch()
    path.chmod(0o660)
    os.chown(str(path), 1234, 4321)
    if not can_give_away:
        monkeypatch.setattr(os, "fchown", lambda *_: os.close(-1))
    decision_file.add(str(path), [ENTRY])
    assert path.stat()[4:6] == (1234, 4321) and os.listdir(str(tmp_path)) == ["board.json"]
    assert path.stat().st_mode & 0o777 == 0o660
    assert json.loads(path.read_text())["decisions"] == [ENTRY]
