"""The object cache, stale libraries, damaged files and signals, with a fake compiler."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from benchmarks.support.packages import import_package, write_package
from gradsmith.errors import BuildError
from gradsmith.native import build_record, object_cache, toolchain
from gradsmith.native.build import build_library
from gradsmith.native.library import find_library
from tests.support.corruption import corrupt_file
from tests.support.fake_compiler import install_fake_compiler
from tests.support.specs import format_op_spec

SPECS = "".join(format_op_spec(f"out = x * {n + 2}", name=f"op_{n}") for n in range(4))


@pytest.fixture
def package(tmp_path, monkeypatch):
    install_fake_compiler(tmp_path, monkeypatch)
    return write_package(tmp_path, "recovered", SPECS)


@pytest.mark.parametrize("kind", ["truncated", "flipped bit"])
def test_damaged_build_product_is_a_miss(package, kind):
    library = build_library(package)
    expected = library.read_bytes()
    directory = object_cache.get_object_directory()
    for pattern in ("*.o", "*.gch", "*.h", "*.sha256"):
        for path in {*directory.glob(pattern), *directory.glob("*.o"), library}:
            corrupt_file(path, kind)
        with pytest.warns(RuntimeWarning, match="damaged.*gradsmith build"):
            assert find_library(package) is None
        assert build_library(package).read_bytes() == expected, pattern
        assert find_library(package) == library


def test_concurrent_builds_compile_once(package):
    command = [sys.executable, "-m", "gradsmith", "build", package]
    builders = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    outputs = [builder.communicate()[0] for builder in builders]
    assert [builder.returncode for builder in builders] == [0, 0]
    assert sum("linking" in output for output in outputs) == 1


def test_rebuild_compiles_only_changed_ops_and_removes_stale_files(package, capfd):
    build_library(package)
    for name in ("ops.h.gch", "rows.o", "rows.o.sha256", ".ninja_log"):
        (package / "_build" / name).touch()
    write_package(package.parent, package.name, SPECS.replace("x * 3", "x * 30"))
    assert find_library(package) is None
    library = build_library(package, show_progress=True)
    assert re.findall("compiling (.*)", capfd.readouterr().out) == ["op_1.cpp"]
    assert {path.name for path in library.parent.iterdir()} - {"lock"} == {
        *(library.name, f"{library.name}.sha256", "build.json", ".gitignore")
    }


def test_copy_of_a_package_reuses_its_objects(package, tmp_path, capfd, monkeypatch):
    copy = shutil.copytree(package, tmp_path / "copy")
    expected = build_library(package).read_bytes()
    assert build_library(copy, show_progress=True).read_bytes() == expected
    assert "compiling" not in capfd.readouterr().out
    shutil.rmtree(copy / "_build")
    monkeypatch.setenv("CXXFLAGS", "-g")
    build_library(copy, show_progress=True)
    assert "compiling op_0.cpp" in capfd.readouterr().out


def test_header_of_a_hand_written_source_is_a_dependency(package, capfd):
    (package / "cpp/bodies.cpp").write_text('#include "constants.h"')
    for value in range(2):
        (package / "cpp/constants.h").write_text(f"int value = {value};")
        build_library(package, show_progress=True, unity=True)
        assert "compiling bodies.cpp\n" in capfd.readouterr().out


def test_failed_build_keeps_its_completed_objects(package, capfd, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    (package / "cpp/invalid.cpp").touch()
    with pytest.raises(BuildError, match="syntax error"):
        build_library(package)
    (package / "cpp/invalid.cpp").unlink()
    build_library(package, show_progress=True)
    output = capfd.readouterr().out
    assert "linking" in output and "precompiling" not in output


def test_cache_evicts_least_recently_used_entries(package, tmp_path, monkeypatch):
    monkeypatch.setattr(object_cache, "MAX_CACHE_BYTES", 25)
    for time, name in enumerate(["first.o", "second.o", "third.o"]):
        (tmp_path / name).write_bytes(bytes(10))
        object_cache.store_entries([tmp_path / name])
        os.utime(object_cache.get_object_directory() / name, (time, time))
        assert object_cache.find_entry("first.o")
    assert object_cache.find_entry("third.o")
    assert not object_cache.find_entry("second.o")


def test_build_succeeds_without_a_writable_cache(package, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path / "file/cache"))
    assert build_library(package) == find_library(package)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("torch", r"built with torch \S+, and 0.1 is installed"),
        ("gradsmith", r"built with gradsmith \S+, and 0.0 is installed"),
        ("specs", r"C\+\+ sources have changed"),
        ("cpu", "wider instruction set than DEFAULT"),
        ("record", "another version of gradsmith"),
    ],
)
def test_import_explains_a_stale_library_once(package, monkeypatch, change, cause):
    monkeypatch.setattr(toolchain, "get_instruction_sets", lambda: ["AVX2"])
    library = build_library(package)
    if change == "torch":
        monkeypatch.setattr(toolchain, "get_torch_version", lambda: "0.1")
    elif change == "gradsmith":
        monkeypatch.setattr(build_record, "__version__", "0.0")
    elif change == "specs":
        write_package(package.parent, package.name, SPECS.replace("x * 3", "x * 30"))
    elif change == "cpu":
        monkeypatch.setattr(toolchain, "get_instruction_sets", lambda: ["DEFAULT"])
    else:
        library.rename(library.with_name("lib0123-avx2.so"))
        library.with_name("build.json").unlink()
    with pytest.warns(RuntimeWarning, match=f"{cause}.*`gradsmith build") as messages:
        assert import_package(package).backend == "python"
    assert sum(str(package) in str(entry.message) for entry in messages) == 1


@pytest.mark.parametrize(
    ("version", "expected"),
    [("2.16.0+cu130", "2.16.0"), ("2.17.0a0+git1234", "2.17.0a0+git1234")],
)
def test_only_releases_share_libraries_across_builds(monkeypatch, version, expected):
    monkeypatch.setattr(torch, "__version__", version)
    assert toolchain.get_torch_version() == expected


@pytest.mark.parametrize(
    ("name", "delay", "expected_status"),
    [("TERM", 1000, 128 + signal.SIGTERM), ("KILL", 0.05, -signal.SIGKILL)],
)
def test_next_build_finishes_a_killed_one(
    package, tmp_path, name, delay, expected_status
):
    script = f'SIGNAL_BUILD={name} DELAY={delay} BUILD_PID=$$ exec "$@"'
    command = [sys.executable, "-m", "gradsmith", "build", package]
    process = subprocess.run(["sh", "-c", script, "sh", *command], timeout=120)
    assert process.returncode == expected_status
    assert find_library(package) is None
    if name == "TERM":
        assert not list(tmp_path.rglob("*.partial"))
    (package / "_build/.libearlier.so.partial").touch()
    assert build_library(package) == find_library(package)
    assert not list(tmp_path.rglob("*.partial"))


def test_macos_gets_no_bare_openmp_flag(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "-Xpreprocessor -fopenmp" in " ".join(toolchain.get_library_flags("DEFAULT"))
    assert "-fopenmp" not in toolchain.get_shared_link_flags()
