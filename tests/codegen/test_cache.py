"""The cache on disk: what a hit skips, and that nothing wrong with the folder reaches the user."""

import dataclasses
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from harness import check_exact

import convplan
from convplan import ConvDescriptor, DescriptorError
from convplan.codegen.compiling import cache
from convplan.codegen.targets.cpu import host_target

DESC = ConvDescriptor.parse("mb3ic19ih9oc21kh3ph1")


def files(folder):
    return sorted(folder.glob("kernels/*/*"))


def forbid(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(f"convplan.{name}", lambda *arguments, name=name: pytest.fail(f"{name} was called"))


def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("pass_name, constant", [("fwd", False), ("bwd", True), ("upd", False)])
def test_a_hit_neither_plans_nor_lowers(pass_name, constant, monkeypatch):
    check_exact(DESC, pass_name, algorithm="direct", constant_filter=constant)
    forbid(monkeypatch, "problem.convolution.Convolution.problem")
    check_exact(DESC, pass_name, algorithm="direct", constant_filter=constant)


@pytest.mark.parametrize("on_disk", [True, False])
def test_another_batch_emits_nothing(on_disk, monkeypatch, cache_folder):
    monkeypatch.setenv("CONVPLAN_CACHE_MB", "100" if on_disk else "0")
    layer = convplan.create_layer(DESC, algorithm="direct")
    if on_disk:
        layer.close()
    forbid(monkeypatch, "codegen.cpu.emit.emit_program")
    convplan.create_layer(dataclasses.replace(DESC, input_shape=(7, 19, 9, 9)), plan=layer.plan)
    assert bool(files(cache_folder)) == on_disk


def test_everything_that_shapes_the_code_is_in_the_key():
    changes = [{}, {"dtype": "bfloat16"}, {"input_layout": "NHWC"}, {"input_halo": 1}, {"accumulate": True}]
    changes += [{"post_ops": [("clamp", 0, top)]} for top in (6, 7)]
    for change in changes:
        check_exact(ConvDescriptor.parse("ic5ih6oc3kh2", **change), "fwd", algorithm="direct")
    targets = [
        host_target(),
        *(dataclasses.replace(host_target(), **c) for c in ({"l2": 1}, {"features": frozenset()})),
    ]
    assert len({cache.digest([target]) for target in targets}) == 3


def test_other_processes_share_entries_until_the_source_changes(tmp_path):
    shutil.copytree(Path(convplan.__file__).parent, tmp_path / "convplan")
    code = """
import os, convplan.codegen.targets.cpu as t, convplan.codegen.compiling.cache as c
print(c.cached([t.host_target()], lambda: str(os.getpid()).encode()))"""
    answers = [python(code, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}).communicate()[0] for seed in "12"]
    with (tmp_path / "convplan/codegen/cpu/emit.py").open("a") as file:
        file.write("# changed\n")
    assert answers[0] == answers[1] != python(code, cwd=tmp_path).communicate()[0] != ""


def test_a_pass_is_keyed_by_the_source_that_decides_its_code(tmp_path):
    deciding = ["layouts/layout.py", "codegen/cuda/gemm.cuh", "problem/epilogue.py", "solvers/direct/gather.py"]
    deciding.append("planning/planner.py")
    shutil.copytree(Path(convplan.__file__).parent, tmp_path / "convplan")
    code = """
import convplan.planning.explore, convplan.codegen.compiling.cache as c
decided = convplan.planning.explore.decided_for(convplan.ConvDescriptor.parse("ic4ih4oc4kh1"), plan=None)
print(c.digest(decided.planner.passes["fwd"].key))"""
    before = python(code, cwd=tmp_path).communicate()[0]
    for edited in [*deciding, "workbench/report.py", "execution/layer.py"]:
        with (tmp_path / "convplan" / edited).open("a") as file:
            file.write("\n")
        after = python(code, cwd=tmp_path).communicate()[0]
        assert before and after and (after != before) == (edited in deciding), edited
        before = after


@pytest.mark.filterwarnings("ignore:convplan ignores the kernel cache")
@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "swapped", "writable by others", "pipe", "folder"])
def test_a_bad_entry_is_made_again(damage, cache_folder):
    cache.cached(["other"], lambda: b"other")
    (other,) = files(cache_folder)
    cache.cached(["key"], lambda: b"old")
    (path,) = set(files(cache_folder)) - {other}
    whole = path.read_bytes()
    contents = {"empty": b"", "cut": whole[:-1], "flipped": whole[:-1] + b"e", "swapped": other.read_bytes()}
    if damage in contents:
        path.write_bytes(contents[damage])
    elif damage == "writable by others":
        path.chmod(0o666)
    else:
        path.unlink()
        (os.mkfifo if damage == "pipe" else os.mkdir)(path)
    assert cache.cached(["key"], lambda: b"new") == b"new"
    assert cache.cached(["key"], lambda: b"newer") == (b"newer" if damage == "folder" else b"new")


def test_the_next_write_clears_what_a_killed_one_left(cache_folder):
    code = """
import os, convplan.codegen.compiling.cache as c
os.replace = lambda *_: os._exit(9)
c.cached(["key"], lambda: b"lost")"""
    assert python(code).wait() == 9
    assert [path.suffix for path in files(cache_folder)] == [".tmp"]
    assert cache.cached(["key"], lambda: b"kept") == b"kept"
    assert [path.suffix for path in files(cache_folder)] == [""]


def test_it_is_private(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVPLAN_CACHE_DIR", str(tmp_path / "a/b"))
    cache.cached(["key"], lambda: b"ours")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(UserWarning, match=r"ignores the kernel cache in .*a/b.*another user owns") as warned:
        assert [cache.cached(["key"], lambda: b"theirs") for _ in range(3)] == [b"theirs"] * 3
    assert len(warned) == 1


def test_a_folder_that_cannot_be_written_is_skipped(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CONVPLAN_CACHE_DIR", str(tmp_path / "file/cache"))  # which stops root too
    check_exact(DESC, "fwd", algorithm="direct")
    assert cache.usage() == (0, 0)


def test_the_least_recently_used_make_room(monkeypatch, cache_folder):
    monkeypatch.setenv("CONVPLAN_CACHE_MB", "1")
    cache.cached(["favourite"], lambda: b"kept")
    for number in range(300):
        cache.cached([number], lambda: bytes(7000))
        assert cache.cached(["favourite"], lambda: b"lost") == b"kept"
    assert cache.cached(["huge"], lambda: bytes(2 << 20)) == bytes(2 << 20)
    assert 1 << 19 < sum(path.stat().st_size for path in files(cache_folder)) <= cache.usage()[1] <= 1 << 20
    cache.clear()
    assert not files(cache_folder)
    monkeypatch.setenv("CONVPLAN_CACHE_MB", "1G")
    with pytest.raises(DescriptorError, match="CONVPLAN_CACHE_MB is '1G'"):
        convplan.create_layer(DESC)


def test_racing_processes_see_only_whole_entries(monkeypatch):
    monkeypatch.setenv("CONVPLAN_CACHE_MB", "1")
    code = """
from convplan.codegen.compiling.cache import cached
print(all(cached([i % 97], lambda: bytes([i % 97]) * 30000) == bytes([i % 97]) * 30000 for i in range(1500)))"""
    assert [each.communicate()[0] for each in [python(code) for _ in range(3)]] == ["True\n"] * 3


def test_importing_loads_no_extra():
    slow = {"cupy", "torch", "onnx", "matplotlib", "filelock", "ml_dtypes"}
    code = f"import sys, convplan; print({slow} & set(sys.modules))"
    assert python(code).communicate()[0] == "set()\n"
    assert all(hasattr(convplan, name) and name in dir(convplan) for name in convplan.__all__)
    assert not hasattr(convplan, "convolve")


def test_narrow_floats_work_before_ml_dtypes_is_imported():
    code = "import convplan; print(convplan.convert([[[1.5]]], 'NWC', 'bfloat16').numpy().astype('f').item())"
    assert python(code).communicate()[0] == "1.5\n"
