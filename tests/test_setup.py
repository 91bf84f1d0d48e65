"""The test command's set-up, on made-up machines, and what tests do without their system packages."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import system_packages

TESTS = Path(__file__).parent
# Stands in for apt-get, and can install only qemu.
APT_GET = """
echo "$*" >>"$LOG"
case "$*" in
  *install*qemu-user) cp "$PATH/apt-get" "$PATH/qemu-aarch64" ;;
  *install*) exit 100 ;;
esac
"""


def install_on(folder, programs):
    """Runs the installer with only these shell scripts, and a few basics, on the PATH. Returns (apt's log, stderr)."""
    for name in ("bash", "env", "cp"):
        (folder / name).symlink_to(shutil.which(name))
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    log = folder / "log"
    log.touch()
    command = [TESTS / "install-packages", "g++", "binutils-aarch64-linux-gnu", "qemu-user"]
    result = subprocess.run(command, env={"PATH": folder, "LOG": log}, capture_output=True, text=True, check=True)
    return log.read_text(), result.stderr


@pytest.mark.parametrize("user", [{"id": "echo 0"}, {"id": "echo 1000", "sudo": '[ "$1" = -n ] && shift && "$@"'}])
def test_what_is_missing_is_installed_even_if_another_package_fails(user, tmp_path):
    log, messages = install_on(tmp_path, {"apt-get": APT_GET, "g++": "", **user})
    assert log.count("update") == 1 and "g++" not in log
    assert (tmp_path / "qemu-aarch64").exists()
    assert messages.count("Could not install") == 1 and "package binutils-aarch64-linux-gnu" in messages


@pytest.mark.parametrize(
    "programs",
    [
        {"id": "echo 0"},
        {"id": "echo 1000", "apt-get": APT_GET},
        {"id": "echo 1000", "apt-get": APT_GET, "sudo": "exit 1"},
    ],
    ids=["no apt", "no sudo", "sudo wants a password"],
)
def test_without_the_means_it_names_the_packages_and_goes_on(programs, tmp_path):
    log, messages = install_on(tmp_path, programs)
    assert log == "" and messages.count("Could not install") == 3 and "package qemu-user" in messages


@pytest.mark.parametrize("in_ci, outcome", [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_package_skips_a_test_except_in_ci(in_ci, outcome, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setenv("CONVPLAN_TEST_REQUIRE_PACKAGES", in_ci)
    with pytest.raises(outcome, match="apt-get install qemu-user"):
        system_packages.require("qemu-aarch64")


def test_the_test_command_installs_every_package():
    assert set(system_packages.PACKAGES.values()) <= set((TESTS / "run").read_text().split())
