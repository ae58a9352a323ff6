import errno
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from recurra import storage
from recurra.errors import InputError


def save_version(folder, version, size=4):
    """Every part of the model states its version, and the side file's name differs between versions."""
    files = {"side.txt": str(version).encode(), f"only{version}.txt": b""}
    storage.write(folder, "Thing", {"version": version}, {"w": torch.full((size,), float(version))}, files)


def whole_version(folder):
    saved = storage.read(folder)
    version = saved.config["version"]
    assert saved.tensors["w"].eq(version).all()
    assert saved.files == {"side.txt": str(version).encode(), f"only{version}.txt": b""}
    return version


def names(folder):
    return {path.name for path in folder.iterdir()}


@contextmanager
def disk_full_after(size):
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_tensors_of_any_layout_and_dtype_come_back_with_their_ties(tmp_path):
    base = torch.randn(4, 6)
    tensors = {"row": base[1], "a": base, "b": base.detach(), "turned": base.T, "half": base.bfloat16()}
    tensors |= {"count": torch.tensor(3), "none": torch.zeros(0, 2), "none2": torch.zeros(0, 2)}
    storage.write(tmp_path / "new" / "model", "Thing", {"name": "ξ"}, tensors)
    saved = storage.read(tmp_path / "new" / "model", "Thing")
    assert saved.config == {"name": "ξ"}
    torch.testing.assert_close(saved.tensors, tensors, rtol=0, atol=0)
    assert saved.tensors["a"] is saved.tensors["b"]
    converted = storage.read(tmp_path / "new" / "model", dtype=torch.float64).tensors
    assert (converted["half"].dtype, converted["count"].dtype) == (torch.float64, torch.int64)


def test_saving_again_replaces_the_model_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save_version(tmp_path, 1)
    save_version(tmp_path, 2)
    assert whole_version(tmp_path) == 2
    assert names(tmp_path) == {"config.json", "model.safetensors", "side.txt", "only2.txt", "notes.txt"}
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "notes.txt").stat().st_mode


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "side.txt"])
def test_a_file_of_the_users_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"overwrite .*{name}"):
        save_version(tmp_path, 1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "{}"}


def test_a_crash_at_any_moment_leaves_a_whole_model(tmp_path, monkeypatch):
    folder, crashes = tmp_path / "model", []
    save_version(folder, 1)

    def copying_first(operation):
        def run(*args, **kwargs):
            crashes.append(shutil.copytree(folder, tmp_path / str(len(crashes))))
            return operation(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in ["fsync", "rename", "replace", "unlink", "rmdir"]:
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save_version(folder, 2)
    versions = [whole_version(crashed) for crashed in crashes]
    assert versions == sorted(versions) and set(versions) == {1, 2}
    for crashed in crashes:
        save_version(crashed, 3)
        assert whole_version(crashed) == 3
        assert names(crashed) == {"config.json", "model.safetensors", "side.txt", "only3.txt"}


def test_a_full_disk_leaves_the_earlier_model(tmp_path):
    save_version(tmp_path, 1)
    before = names(tmp_path)
    with pytest.raises(InputError, match="cannot save"), disk_full_after(2**20):
        save_version(tmp_path, 2, size=2**19)
    assert (whole_version(tmp_path), names(tmp_path)) == (1, before)


def test_saves_and_loads_at_the_same_time_see_whole_models(tmp_path):
    def save_and_load(version):
        save_version(tmp_path, version)
        return whole_version(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(16))) <= set(range(16))


@pytest.mark.parametrize("other_files", [True, False])
def test_a_load_that_a_save_overtakes_starts_again(tmp_path, monkeypatch, other_files):
    def save(version):
        storage.write(
            tmp_path,
            "Thing",
            {"version": version},
            {"w": torch.tensor(version)},
            {"side": bytes(version * other_files)},
        )

    def overtaken(path):
        monkeypatch.undo()
        save(2)
        return storage.open_tensors(path)

    save(1)
    monkeypatch.setattr(storage, "_POSIX", True)
    monkeypatch.setattr(storage, "open_tensors", overtaken)
    saved = storage.read(tmp_path)
    assert saved.config["version"] == saved.tensors["w"] == 2


def test_a_file_system_without_locks_still_works(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(storage, "FileLock", refuse)
    save_version(tmp_path, 1)
    (tmp_path / ".recurra-lock").touch()
    assert whole_version(tmp_path) == 1


def test_nothing_is_open_when_it_is_replaced_where_that_is_forbidden(tmp_path, like_windows):
    def save_and_load(version):
        save_version(tmp_path, version)
        return whole_version(tmp_path)

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(save_and_load, range(9))) <= set(range(9))
    with (tmp_path / "model.safetensors").open("rb+") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")
    with pytest.raises(InputError) as held:
        storage.read(tmp_path)
    assert "checksum" in str(held.value) and save_and_load(9) == 9
    with storage.replacing(tmp_path / "out.csv") as scratch:
        scratch.write_text("new")
    assert (tmp_path / "out.csv").read_text() == "new" and not like_windows


def test_a_change_to_any_byte_of_the_weights_or_a_side_file_is_found(tmp_path):
    tensors = {"a": torch.randn(3).bfloat16(), "b": torch.tensor(7), "c": torch.tensor([True, False])}
    storage.write(tmp_path, "Thing", {}, tensors, {"side.bin": b"abc"})
    for name, size in [("model.safetensors", 16), ("side.bin", 3)]:
        whole = (tmp_path / name).read_bytes()
        for index in range(len(whole) - size, len(whole)):
            (tmp_path / name).write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
            with pytest.raises(InputError, match=f"{name} is damaged"):
                storage.read(tmp_path, dtype=torch.float16)
        (tmp_path / name).write_bytes(whole)


def test_a_users_file_in_the_staging_folder_is_not_deleted(tmp_path):
    mine = tmp_path / ".recurra-staging" / "notes.txt"
    mine.parent.mkdir()
    mine.write_text("mine")
    with pytest.raises(InputError, match=r"would delete .*notes\.txt"):
        save_version(tmp_path, 1)
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("name", ["../outside.txt", "config.json"])
def test_a_side_file_cannot_land_on_another_file(tmp_path, name):
    with pytest.raises(InputError, match="cannot be the name"):
        storage.write(tmp_path / "model", "Thing", {}, {}, {name: b""})
    assert not names(tmp_path)


def test_loaded_tensors_outlive_their_file(tmp_path):
    save_version(tmp_path, 1, size=10_000)
    saved = storage.read(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert saved.tensors["w"].sum() == 10_000


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 20, -3])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    save_version(tmp_path, 1)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        storage.read(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "side.txt"])
def test_a_missing_file_is_named(tmp_path, name):
    save_version(tmp_path, 1)
    (tmp_path / name).unlink()
    with pytest.raises(InputError, match=name):
        storage.read(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "version 99.*upgrade"),
        ({"format": "other"}, "not written by recurra"),
        ({"kind": "Other"}, "Other, not a Thing"),
        ({"config": None}, "'config' is missing"),
        ({"files": ["../side.txt"]}, "own folder"),
        ({"files": [".."]}, "own folder"),
        ({"tied": {"a": [1]}}, "'tied' must map"),
    ],
)
def test_a_config_that_cannot_be_used_is_explained(tmp_path, change, message):
    save_version(tmp_path, 1)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        storage.read(tmp_path, "Thing")


def test_a_single_file_is_replaced_only_on_success(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), storage.replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    with storage.replacing(path) as scratch:
        scratch.write_text("new")
    assert (path.read_text(), names(tmp_path)) == ("new", {"out.csv"})
