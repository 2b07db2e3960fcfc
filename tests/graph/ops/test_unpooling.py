"""MediaPipe's max pooling and unpooling, tested as a pair because XNNPACK's indices differ."""

import pytest

from onert_train import GraphBuilder
from tests.support import assert_close, normal, run_litert


def predict_with_both(padding, *size):
    b = GraphBuilder()
    x = normal(3, *size, 2)
    window = {"filter_h": 4, "filter_w": 3, "stride_h": 4, "stride_w": 3}
    image = b.input((1, *size, 2))
    pooled = b.multi_op("MaxPoolingWithArgmax2D", 2, image, padding=padding, **window)
    model = b.build(b.op("MaxUnpooling2D", *pooled, padding="VALID", **window), format="tflite")
    return model.predict(x)[0], run_litert(model.to_bytes(), [x], accelerated=True)[0][:, 0]


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
def test_pool_and_unpool_match_xnnpack(padding):
    assert_close(*predict_with_both(padding, 11, 8))


def test_windows_that_begin_in_the_padding_have_xnnpacks_maxima():
    """XNNPACK pads by repeating the image's edge, and so may place a maximum in the padding."""
    actual, expected = (y.reshape(3, 3, 4, 4, 3, 2) for y in predict_with_both("SAME", 9, 10))
    assert_close(actual.sum((2, 4)), expected.sum((2, 4)))
    assert_close(actual[:, 1:, :, 1:], expected[:, 1:, :, 1:])
