"""Tables that list image files."""

import numpy as np
import pytest

from onert_train import Data, DataError
from tests.builders.task_datasets import write_file
from tests.data.image.test_feed import identity_model


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize(
    ("row", "message"), [("2.png,5,", "has '', which is no number"), ("2.pngg,5,6", "'2.pngg'")]
)
def test_a_bad_row_is_refused_wherever_it_is(tmp_path, position, row, message):
    for index in range(3):
        write_file(tmp_path / f"{index}.png", np.zeros((8, 8, 3), np.uint8))
    rows = ["0.png,1,2", "1.png,3,4"]
    rows.insert(position, row)
    write_file(tmp_path / "t.csv", "\n".join(["file,x,y", *rows]))
    with pytest.raises(DataError, match=f"line {position + 2} .*{message}"):
        identity_model((1, 8, 8, 3)).evaluate(Data.open(tmp_path / "t.csv"))
