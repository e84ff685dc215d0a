"""What a sync lists, writes and deletes, on two directories of this process."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from monarch.code_sync import Workspace, _sync
from monarch.code_sync._listing import MANIFEST, listing
from monarch.code_sync._mirror import Mirror, Piece


def put(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def here(tmp_path):
    (tmp_path / "here" / ".git").mkdir(parents=True)
    return tmp_path / "here"


@pytest.fixture
def there(tmp_path):
    return tmp_path / "there"


def sync(here, there, prefix=""):
    mirror = Mirror(there, prefix, listing(here))
    needed, deleted = mirror.prepare()
    for batch in _sync._batches(here, needed):
        mirror.write(batch)
    return needed, deleted


def test_only_changes_are_sent(here, there):
    put(here, {"a.py": "1", "pkg/it's b.py": "2", "run.sh": "3"})
    (here / "link").symlink_to("a.py")
    assert sync(here, there) == (["a.py", "pkg/it's b.py", "run.sh"], [])
    assert sync(here, there) == ([], [])
    before = (here / "a.py").stat()
    put(here, {"a.py": "9"})
    os.utime(here / "a.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    (here / "run.sh").chmod(0o755)
    assert sync(here, there) == (["a.py", "run.sh"], [])
    assert listing(there) == listing(here)


@pytest.mark.parametrize("size", [0, 7, 8, 9, 16, 30])
def test_files_larger_than_a_batch(here, there, monkeypatch, size):
    monkeypatch.setattr(_sync, "_BATCH_BYTES", 8)
    put(here, {"a": "x" * size, "b": "y" * size})
    sync(here, there)
    assert (there / "a").read_text() + (there / "b").read_text() == "x" * size + "y" * size


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_listing_agrees_with_git(here):
    subprocess.run(["git", "init", "-q", here], check=True)
    names = "a.py a.log keep.log build/x sub/build sub/b.log sub/c.tmp sub/deep/c.tmp top sub/top"
    put(here, dict.fromkeys([*names.split(), "private"], ""))
    put(here, {".git/info/exclude": "private\n", "sub/.gitignore": "/c.tmp\r\n!b.log\r\n"})
    put(here, {".gitignore": "# note\n*.log\n!keep.log\nbuild/\n!build/x\n/top\n!\n"})
    for root in here, here / "sub":
        command = ["git", "-c", "core.excludesFile=", "ls-files", "-o", "--exclude-standard"]
        theirs = subprocess.check_output(command, cwd=root, text=True).split()
        assert {n for n, e in listing(root).items() if e.kind == "file"} == set(theirs)


def test_only_what_sync_wrote_is_deleted(here, there):
    put(there, {"same.py": "1", "out/checkpoint": "2"})
    put(here, {"same.py": "1", "out/a.py": "3", "gone/b.py": "4", "edited.py": "5"})
    sync(here, there)
    put(there, {"edited.py": "changed there", "gone/__pycache__/b.cpython-311.pyc": ""})
    shutil.rmtree(here)
    here.mkdir()
    assert sync(here, there) == ([], ["out/a.py", "gone/b.py", "gone"])
    assert set(listing(there)) == {"same.py", "out", "out/checkpoint", "edited.py"}


def test_a_directory_synced_onto_itself_loses_nothing(here):
    put(here, {"a.py": "1"})
    sync(here, here)
    put(here, {".gitignore": "a.py"})
    assert sync(here, here) == ([], [])
    assert (here / "a.py").exists()


def test_a_mirror_inside_its_source_does_not_grow(here):
    put(here, {"a.py": "1"})
    sync(here, here / "copy")
    assert sync(here, here / "copy") == ([], [])


def test_files_and_directories_trade_places(here, there):
    put(here, {"a": "1", "b/c": "2"})
    sync(here, there)
    (here / "a").unlink()
    shutil.rmtree(here / "b")
    put(here, {"a/c": "1", "b": "2"})
    sync(here, there)
    assert listing(there) == listing(here)


def test_a_directory_of_results_is_not_replaced_by_a_file(here, there):
    put(there, {"a/result": "1"})
    put(here, {"a": "2"})
    with pytest.raises(FileExistsError, match="Move it away"):
        sync(here, there)
    assert (there / "a/result").exists()


def test_nothing_is_written_outside_the_workspace(here, there, tmp_path):
    outside = tmp_path / "outside"
    put(outside, {"a.py": "theirs"})
    put(here, {"a.py": "ours"})
    there.mkdir()
    (there / "a.py").symlink_to(outside / "a.py")
    (there / "door").symlink_to(outside)
    sync(here, there)
    with pytest.raises(NotADirectoryError, match="symbolic link"):
        sync(here, there, "door")
    for prefix in "../outside", str(outside):
        with pytest.raises(ValueError, match="outside the workspace"):
            sync(here, there, prefix)
    assert (outside / "a.py").read_text() == "theirs"
    assert (there / "a.py").read_text() == "ours"


def test_an_interrupted_transfer_keeps_the_old_file(here, there):
    put(here, {"a": "old"})
    sync(here, there)
    put(here, {"a": "new"})
    mirror = Mirror(there, "", listing(here))
    mirror.prepare()
    mirror.write([Piece("a", b"n", False)])
    mirror.close()
    assert list(listing(there)) == ["a"]
    assert (there / "a").read_text() == "old"


def test_a_version_1_manifest_is_read_and_a_damaged_one_is_named(here, there):
    put(there, {"old/empty.py": ""})
    shutil.copy(Path(__file__).parent / "fixtures/sync-manifest-v1.json", there / MANIFEST)
    assert sync(here, there) == ([], ["old/empty.py", "old"])
    put(there, {MANIFEST: "{"})
    with pytest.raises(RuntimeError, match="Delete it to start afresh"):
        sync(here, there)


def test_workspace_forms():
    assert Workspace(["/x/a/", Path("/y/b")]).dirs == {Path("/x/a"): "a", Path("/y/b"): "b"}
    assert Workspace({"/x/a": "lib"}).dirs == {Path("/x/a"): "lib"}
    with pytest.raises(ValueError, match="would be synced to 'a'"):
        _sync._directories(Workspace(["/x/a", "/y/a"]))
