"""Several processes may write one path at the same time."""

from onert_train.files import staging, write_file


def test_a_partial_file_that_another_writer_cleared_is_made_again(tmp_path):
    made = []

    def make_while_another_writes(partial):
        partial.touch()
        made.append(partial)
        if len(made) == 1:
            write_file(tmp_path / "model", [b"other"])

    with staging(tmp_path / "model", make_while_another_writes) as partial:
        write_file(tmp_path / "model", [b"third"])
        assert partial.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
