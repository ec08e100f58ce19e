import pytest

from graphmill_engine.support.files import replacing


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    (target := tmp_path / "file").write_text("old")
    with replacing(target) as partial:
        partial.write_text("new")
        partial.chmod(0o400)
        assert target.read_text() == "old"
    assert contents(tmp_path) == {"file": "new"}


def test_a_failure_leaves_only_the_old_file(tmp_path):
    (target := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(target) as partial:
        partial.write_text("new")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"file": "old"}
