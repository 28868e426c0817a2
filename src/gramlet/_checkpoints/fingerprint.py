"""Tell one model's weights from another's, without reading them all."""

import hashlib
from collections.abc import Iterable

from gramlet._checkpoints.tensors import Tensor

TENSORS, BYTES_EACH = 64, 4096


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Of names, types, shapes and sampled bytes; not of the files that the tensors lie in."""
    ordered, digest = sorted(tensors, key=lambda tensor: tensor.name), hashlib.sha256()
    digest.update(repr([(tensor.name, tensor.dtype, tensor.shape) for tensor in ordered]).encode())
    # By hash and not by stride, which could fall in step with the layers and miss a whole kind of tensor.
    for tensor in sorted(ordered, key=lambda tensor: hashlib.sha256(tensor.name.encode()).digest())[:TENSORS]:
        digest.update(tensor.store.read(tensor.file, tensor.offset, min(tensor.size, BYTES_EACH)))
    return digest.hexdigest()[:16]
