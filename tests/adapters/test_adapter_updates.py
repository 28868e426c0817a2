"""Sparse updates under stock optimisers, against dense arithmetic."""

import copy

import pytest
import torch
from tiny_adapters import ENGRAM, MEMORIES, base_model, tokens, with_memory

from gramlet._adapters.memories import adapter_of

RATE = 1e-3


def table_of(model):
    return next(iter(adapter_of(model).tables_by_name().values())).weight


def loss(model, seed):
    return model(ids := tokens(1, 5, seed=seed), labels=ids).loss


def stepped(model, step, **options):
    """The table after a few steps of AdamW."""
    optimizer = torch.optim.AdamW(adapter_of(model).parameters(), RATE, **options)
    for seed in range(3):
        step(optimizer, lambda seed=seed: loss(model, seed))
        optimizer.zero_grad()
    return table_of(model).detach()


def plain_step(optimizer, forward):
    forward().backward()
    optimizer.step()


@pytest.fixture(scope="module")
def expected():
    return stepped(with_memory(base_model(), ENGRAM), plain_step)


@pytest.mark.parametrize(("memory", "multiple"), [("engram", 100), ("xgram", 10)])
def test_accumulated_clipped_and_scheduled_steps_are_row_wise_adagrad(memory, multiple):
    model, twin = (with_memory(base_model(), MEMORIES[memory], sparse=sparse) for sparse in (True, False))
    optimizer = torch.optim.AdamW(adapter_of(model).parameters(), RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    initial, squares = table_of(model).detach().clone(), 0
    for step in range(3):
        twin.load_state_dict(model.state_dict())
        for each in (model, twin):
            each.zero_grad()
            for seed in (step, step + 1):
                loss(each, seed).backward()
        assert table_of(model).grad.is_sparse and not table_of(twin).grad.is_sparse
        norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, twin)]
        torch.testing.assert_close(*norms)
        optimizer.step()
        schedule.step()
        gradient = table_of(twin).grad
        squares += gradient.square().mean(dim=1, keepdim=True)
        change = multiple * RATE * 0.5**step * (gradient / squares.sqrt()).nan_to_num()
        torch.testing.assert_close(table_of(model), table_of(twin) - change)
    unread = squares[:, 0] == 0
    assert unread.any() and torch.equal(table_of(model)[unread], initial[unread])
    assert sum(part.numel() for part in optimizer.state[table_of(model)].values()) == len(initial) + 1


@pytest.mark.parametrize("by_name", [False, True])
def test_a_step_with_a_closure_on_a_copy_of_the_model(by_name, expected):
    def step(optimizer, forward):
        def closure():
            return forward().backward()

        optimizer.step(closure=closure) if by_name else optimizer.step(closure)

    assert torch.equal(stepped(copy.deepcopy(with_memory(base_model(), ENGRAM)), step), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_changes_nothing_and_skips_an_overflow(fused, expected):
    scaler = torch.amp.GradScaler("cpu")

    def step(optimizer, forward):
        for factor in (torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(forward() * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    torch.testing.assert_close(stepped(with_memory(base_model(), ENGRAM), step, fused=fused), expected)


def test_among_processes_the_gradient_is_dense_and_the_update_the_same(monkeypatch, expected):
    monkeypatch.setenv("WORLD_SIZE", "2")
    model = with_memory(base_model(), ENGRAM)
    torch.testing.assert_close(stepped(model, plain_step), expected)
    loss(model, 0).backward()
    assert not table_of(model).grad.is_sparse


def test_other_parameters_and_optimisers_of_sparse_gradients_are_left_alone():
    model, stranger = with_memory(base_model(), ENGRAM), torch.nn.Embedding(3, 2, sparse=True)
    loss(model, 0).backward()
    descended = table_of(model).detach() - 0.5 * table_of(model).grad
    stranger(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="does not support sparse"):
        torch.optim.Adam(stranger.parameters()).step()
    torch.optim.SGD(model.parameters(), 0.5).step()
    torch.testing.assert_close(table_of(model).detach(), descended)
