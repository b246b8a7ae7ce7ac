"""Convolution, linear and gated projection for PyTorch, on kernels tuned for each shape.

Importing the package registers the operators under `torch.ops.triton`.
"""

from naiad._library import cache_info, library_path

__all__ = ["cache_info", "library_path"]
