"""`Loss`, the extension point for loss functions."""

from collections.abc import Sequence

from ...kernels.arrays import Array
from ...settings import LossChoice
from ..outputs.activations import OutputActivation


class Loss:
    """A loss function with its gradient.

    A subclass sets `name` and `title`, and implements `compute`:

        class QuarticLoss(Loss):
            name = "quartic"
            title = "QuarticLoss"

            def compute(self, outputs, targets, gradients):
                error = outputs[0] - targets[0]
                gradients[0][...] = 4 * error**3
                return error**4

    A loss that skips some targets, such as void pixels, also sets `ignores_targets` and implements
    `compute_sample_weights`. The loss of a batch is then the sum of the samples' losses divided by
    the sum of their weights, which makes it a mean over the targets that are not ignored.
    """

    name: str  # Shown in results, such as "mse".
    # The activation that the loss applies itself. If it is set, `compute` receives logits.
    activation: OutputActivation | None = None
    # Whether a sample's loss depends on the others. `compute` then gets whole batches, and returns
    # one value per sample.
    spans_batch = False
    evaluation_batch_size = 0  # The size of those batches in an evaluation.

    @property
    def title(self) -> str:
        """The name in operator listings and profiles, such as "MeanSquaredErrorLoss"."""
        raise NotImplementedError

    @property
    def option(self) -> LossChoice | None:
        """The value of `--loss` that selects this loss, if there is one."""
        return None

    @property
    def ignores_targets(self) -> bool:
        """Whether some targets may not count for the loss."""
        return False

    @property
    def is_plain_cross_entropy(self) -> bool:
        """Whether a fused kernel can run in place of `compute`.

        That needs softmax cross-entropy over the last axis, without smoothing or class weights.
        """
        return False

    def get_activation(self, position: int) -> OutputActivation | None:
        """Return the activation that the loss applies to `outputs[position]`."""
        return self.activation

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        """Return the unreduced loss, and write the gradient of its sum into `gradients`.

        All arrays have the samples on axis 0, and `gradients` has one array for each output. A
        sample's loss is the mean of its returned values, of which there may be any number.
        """
        raise NotImplementedError

    def compute_sample_weights(self, targets: Sequence[Array]) -> Array:
        """Return the fraction of each sample's targets that is not ignored."""
        raise NotImplementedError
