"""A torchvision built for CUDA cannot be imported beside a CPU's torch, for want of two operators.

This runs at Python's start because vLLM also imports models in processes of its own.
"""

import torch

try:
    import torchvision  # noqa: F401
except RuntimeError:
    for name in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )
