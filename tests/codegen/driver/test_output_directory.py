"""`generate` loses no edit of a generated file, and ignores corrupt cache entries."""

import json
import random
import shutil
import signal
from pathlib import Path

import pytest

from gradsmith.cli import main
from gradsmith.codegen.driver import rendering
from gradsmith.errors import GradsmithError
from tests.support.corruption import CORRUPTIONS, corrupt_file
from tests.support.specs import CUBE, SQUARE, generate_files, read_files, write_file


def run_generate(directory, specs, *flags):
    command = [write_file(directory, specs), "-o", directory / "pkg", *flags]
    return main(["generate", *map(str, command)])


def append_edit(path):
    path.write_bytes(path.read_bytes() + b"# My edit.\n")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("specs", [SQUARE + CUBE, CUBE], ids=["same", "op removed"])
def test_every_edited_file_is_named_and_nothing_changes(tmp_path, capsys, specs, seed):
    names = sorted(generate_files(tmp_path, SQUARE + CUBE).keys() - {"gradsmith.json"})
    edited = {"cpp/ops/square.h", *random.Random(seed).sample(names, seed)}
    for name in edited:
        append_edit(tmp_path / "pkg" / name)
    before = read_files(tmp_path / "pkg")
    for flags in ([], ["--check"], ["--check", "--force"], []):
        assert run_generate(tmp_path, specs, *flags) == 1
        assert read_files(tmp_path / "pkg") == before
    message = capsys.readouterr().err
    assert {name for name in names if f"pkg/{name}\n" in message} == edited
    assert run_generate(tmp_path, specs, "--force") == 0
    assert read_files(tmp_path / "pkg") == generate_files(tmp_path / "clean", specs)


def test_crlf_checkout_is_not_an_edit(tmp_path):
    for name, content in generate_files(tmp_path, SQUARE + CUBE).items():
        write_file(tmp_path / "pkg", content.replace(b"\n", b"\r\n"), name)
    assert run_generate(tmp_path, SQUARE + CUBE, "--check") == 0
    actual = generate_files(tmp_path, CUBE)
    assert {
        name: content.replace(b"\r\n", b"\n") for name, content in actual.items()
    } == generate_files(tmp_path / "clean", CUBE)


@pytest.mark.parametrize("manifest", [None, "<<<<<<< HEAD\n{}"])
def test_force_recovers_from_a_lost_manifest_with_a_backup(tmp_path, manifest):
    output = tmp_path / "pkg"
    generate_files(tmp_path, SQUARE + CUBE)
    append_edit(output / "cpp/ops/square.h")
    write_file(output, "// Hand-written.", "cpp/bodies.cpp")
    (output / "gradsmith.json").unlink()
    if manifest:
        write_file(output, manifest, "gradsmith.json")
    before = read_files(output)
    with pytest.raises(GradsmithError, match="--force"):
        generate_files(tmp_path, CUBE)
    assert read_files(output) == before

    generate_files(tmp_path, CUBE, force=True)
    (backup,) = output.glob(".gradsmith-backup/*")
    assert read_files(backup)["cpp/ops/square.h"] == before["cpp/ops/square.h"]
    shutil.rmtree(backup)
    expected = generate_files(tmp_path / "clean", CUBE)
    assert read_files(output) == expected | {"cpp/bodies.cpp": b"// Hand-written."}


def test_force_does_not_overwrite_a_user_file(tmp_path):
    write_file(tmp_path, "mine", "pkg/README.md")
    assert run_generate(tmp_path, SQUARE, "--force") == 1
    assert read_files(tmp_path / "pkg") == {"README.md": b"mine"}


def test_digests_are_added_to_an_older_manifest(tmp_path, capsys):
    expected = generate_files(tmp_path, SQUARE)
    manifest = json.loads(expected["gradsmith.json"])
    del manifest["digests"]
    write_file(tmp_path, json.dumps(manifest), "pkg/gradsmith.json")
    assert run_generate(tmp_path, SQUARE) == 0
    assert read_files(tmp_path / "pkg") == expected and not capsys.readouterr().err


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("method", ["write_bytes", "replace"])
def test_signal_leaves_no_temporary_file(tmp_path, monkeypatch, method, signal_number):
    generate_files(tmp_path, SQUARE)
    original = getattr(Path, method)

    def call_and_signal(path, argument):
        original(path, argument)
        if path.name == ".cube.cpp.partial":
            signal.raise_signal(signal_number)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(Path, method, call_and_signal)
        try:
            status = run_generate(tmp_path, CUBE)
        except SystemExit as error:
            status = error.code
        finally:
            signal.signal(signal.SIGINT, previous_handler)
    assert status == 128 + signal_number
    assert not list(tmp_path.rglob("*.partial"))
    assert generate_files(tmp_path, CUBE) == generate_files(tmp_path / "clean", CUBE)


@pytest.mark.parametrize("kind", [*CORRUPTIONS, "other formula"])
def test_corrupt_cache_entry_is_a_miss(tmp_path, monkeypatch, kind):
    cache = tmp_path / "cache"
    monkeypatch.setenv("GRADSMITH_CACHE", str(cache))

    def corrupt_cache():
        rendering._get_environment.cache_clear()
        for name, content in read_files(cache).items():
            if kind == "other formula":
                write_file(cache, content.replace(b"* 3", b"* 7"), name)
            elif content:
                corrupt_file(cache / name, kind)

    rendering._get_environment.cache_clear()
    expected = generate_files(tmp_path, CUBE)
    assert {path.name for path in cache.iterdir()} == {"codegen", "templates"}
    corrupt_cache()
    assert run_generate(tmp_path, CUBE, "--check") == 0
    shutil.rmtree(tmp_path / "pkg")
    corrupt_cache()
    assert run_generate(tmp_path, CUBE, "--check") == 1
    assert generate_files(tmp_path, CUBE) == expected
