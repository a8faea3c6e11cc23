"""The zoo's kernels, and your own, in PyTorch programs."""

from zoo.backends.extras import require

require("torch", "torch")

from zoo.torch.autograd import wrap  # noqa: E402
from zoo.torch.mode import accelerate  # noqa: E402

__all__ = ["accelerate", "wrap"]
