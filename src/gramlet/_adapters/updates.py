"""Sparse updates of an adapter's tables, under whichever optimiser holds them.

A table's gradient has only the rows that were read, which Adam refuses. So just before an optimiser steps,
those rows take a row-wise Adagrad step at its current learning rate, and their gradient is withdrawn. The
accumulators lie in that optimiser's state. Its schedule, clipping, accumulation and checkpoints all apply.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gramlet._adapters.memories import Adapter
from gramlet._memory.adagrad import adagrad_step

TAKE_SPARSE_GRADIENTS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)  # and are left to it

Call = tuple[tuple[Any, ...], dict[str, Any]]
in_training: WeakSet[Adapter] = WeakSet()  # a pass adds its memory, which may be a copy of the first


def choose_updates(memory: Adapter, sparse: bool) -> None:
    memory.sparse = sparse
    for table in _trainable_tables(memory):
        # NCCL cannot add up sparse gradients. Among processes they are dense, and the update is the same.
        table.sparse = sparse and int(os.environ.get("WORLD_SIZE", 1)) == 1
    if sparse and _trainable_tables(memory):
        _extend_torch()


def _trainable_tables(memory: Adapter) -> list[nn.Embedding]:
    return [table for table in memory.tables_by_name().values() if isinstance(table, nn.Embedding)]


@cache
def _extend_torch() -> torch.library.Library:
    """Once for a process. Clipping needs a sparse tensor's norm, which torch would refuse to take."""
    register_optimizer_step_pre_hook(_before_step)
    library = torch.library.Library("aten", "IMPL")  # its kernels last while the cache holds it
    for backend in ("SparseCPU", "SparseCUDA"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::linalg_vector_norm", backend):
            library.impl("linalg_vector_norm", _sparse_norm, backend)
    return library


def _sparse_norm(
    tensor: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dim is not None or keepdim or order < 0:
        raise NotImplementedError("a sparse tensor has only a norm over all its values, of an order from 0")
    return torch.linalg.vector_norm(tensor.coalesce().values(), order, dtype=dtype)


def _before_step(optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
    """`arguments` begin with the optimiser. A closure, if there is one, has yet to make the gradients."""
    if isinstance(optimizer, TAKE_SPARSE_GRADIENTS):
        return None
    if callable(options.get("closure")):
        return arguments, options | {"closure": partial(_after, options["closure"], optimizer)}
    if arguments[1:] and callable(arguments[1]):
        return (optimizer, partial(_after, arguments[1], optimizer), *arguments[2:]), options
    _update_rows(optimizer)
    return None


def _after(closure: Callable[[], Any], optimizer: Optimizer) -> Any:
    loss = closure()
    _update_rows(optimizer)
    return loss


@torch.no_grad()
def _update_rows(optimizer: Optimizer) -> None:
    rates = {
        table.weight: memory.table_rate
        for memory in in_training
        for table in _trainable_tables(memory)
        # A sharded gradient, as FSDP makes, is left to the optimiser.
        if memory.sparse and type(table.weight.grad) is Tensor and table.weight.ndim == 2
    }
    for group in optimizer.param_groups if rates else ():
        for table in filter(rates.__contains__, group["params"]):
            gradient, table.grad = table.grad if table.grad.is_sparse else table.grad.to_sparse(1), None
            # Under float16, a fused optimiser is handed these two in place of unscaled gradients.
            if getattr(optimizer, "found_inf", False):
                continue
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                gradient = gradient / float(scale)
            state = optimizer.state[table]
            state.setdefault("step", torch.zeros(()))  # Adam looks for it in every state that it loads
            if "squares" not in state:
                state["squares"] = table.new_zeros(len(table))
            ids, rows = adagrad_step(table, gradient, state["squares"], rates[table] * float(group["lr"]))
            table.index_copy_(0, ids, rows)
