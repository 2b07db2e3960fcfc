"""Check that the installed package trains with its C kernels, to the same loss as with NumPy."""

import numpy as np

from onert_train import Data, GraphBuilder, Settings

rng = np.random.default_rng(0)
builder = GraphBuilder()
features = builder.op(
    "CONV_2D", builder.input((1, 24, 24, 16)), rng.normal(size=(32, 3, 3, 16)) / 12, None
)
model = builder.build(builder.op("SOFTMAX", builder.op("MEAN", features, [1, 2])))
data = Data(rng.normal(size=(64, 24, 24, 16)), np.arange(64) % 32)
native, reference = (
    model.copy().fit(data, Settings(epochs=2, learning_rate=0.01, backend=name))
    for name in ("native", "numpy")
)
np.testing.assert_allclose(native.after.loss, reference.after.loss, rtol=1e-4)
print(native.info.backend)
