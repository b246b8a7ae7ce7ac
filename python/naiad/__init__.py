"""Convolution, linear and gated projection for PyTorch, on kernels tuned for each shape.

Importing the package registers the operators under `torch.ops.triton`.
"""

from naiad._library import cache_info, library_path

# isort: split
from naiad import functional, nn
from naiad._patch import patch, unpatch

__all__ = ["cache_info", "functional", "library_path", "nn", "patch", "unpatch"]
