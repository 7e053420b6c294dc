"""The quick form of the fuzzers. They have a process of their own, since they cap its memory."""

import subprocess
import sys
from pathlib import Path

from tests.fuzz.__main__ import FUZZERS
from tests.support import python

ROOT = Path(__file__).parents[2]


def test_every_case_gives_a_result_or_one_of_our_errors():
    command = [sys.executable, "-m", "tests.fuzz", "--scale", "0.015"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines() if "refused" in line] == list(FUZZERS)


def test_a_foreign_error_a_loop_and_a_large_allocation_each_fail():
    code = """
        import sys
        from tests.fuzz import __main__ as fuzz

        faults = iter([lambda: {}[0], lambda: any(False for _ in iter(int, 1)), lambda: b"x" * 2**32])

        async def faulty(folder):
            async def case(generator):
                next(faults)()
            return case

        fuzz.FUZZERS, fuzz.CPU_SECONDS = {"faulty": (faulty, 3)}, 0.2
        sys.exit(fuzz.main())
    """
    done = subprocess.run(python(code), capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1
    assert all(word in done.stdout for word in ("KeyError", "TooSlow", "MemoryError", "3 FAILED")), done
