"""`.ci/gpu`, in a made-up repository."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

FILES = {
    "bin/python": f'#!/bin/sh\nexec {sys.executable} "$@"',
    "bin/nproc": "#!/bin/sh\necho ${OMP_NUM_THREADS:-2}",  # as the real one does
    "bin/compute-sanitizer": "#!/bin/sh\necho Device not supported; exit 255",
    "convplan/__init__.py": "",
    "convplan/__main__.py": "import sys; print(*sys.argv[2:], 'ran'); sys.exit('cudnn:first' in sys.argv)",
    "tests/gpu/check_machine.py": "print('benchmarks: cudnn:first cudnn:second cudnn:third')",
    "tests/gpu/conftest.py": "def pytest_addoption(parser): parser.addoption('--part')",
    "tests/gpu/test_broken.py": "import a_newer_pytorch",
    "tests/gpu/test_sound.py": "import pytest\n@pytest.mark.card\ndef test_it(): pass",
}


def test_every_part_runs_and_reports_although_others_fail(tmp_path):
    script = (Path(__file__).parents[2] / ".ci/gpu").read_text()
    for name, text in (FILES | {".ci/gpu": script}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(shutil.which("bash")).parent), os.defpath])
    command = [tmp_path / ".ci/gpu", tmp_path / "results", "--batch", "8"]
    assert subprocess.run(command, env={"PATH": path}, capture_output=True).returncode == 1
    report, verdicts = (tmp_path / "results").read_text().split("== verdicts\n")
    passed = {line.partition(": ")[0]: ": passed" in line for line in verdicts.splitlines()}
    assert {name for name in passed if passed[name]} == {"machine", "tests-1", "tests-2", "cudnn:second", "cudnn:third"}
    assert {name for name in passed if not passed[name]} == {"imports", "cudnn:first", "memcheck", "racecheck"}
    assert "No module named 'a_newer_pytorch'" in report
    assert report.index("cudnn:second --batch 8 ran") < report.index("1 passed") < report.index("cudnn:third --batch 8")
