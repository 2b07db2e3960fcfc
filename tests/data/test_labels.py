"""Reading a file of class names."""

import pytest

from onert_train.data.labels import read_labels


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"cat\ndog\n", ["cat", "dog"]),
        (b"\xef\xbb\xbf0 cat\r\n\r\n1 sea lion \r\n", ["cat", "sea lion"]),
        ("1:dog\n0:chât".encode("utf-16"), ["chât", "dog"]),
        (b"1,cat\n2,dog", ["cat", "dog"]),
        (b"0  cat\n2  dog", ["cat", "1", "dog"]),
        (b"5 euro\n10 euro", ["5 euro", "10 euro"]),
        (b"7\n3", ["7", "3"]),
    ],
)
def test_label_files_in_common_encodings_and_numberings(tmp_path, content, expected):
    (tmp_path / "labels.txt").write_bytes(content)
    assert read_labels(tmp_path / "labels.txt") == expected
