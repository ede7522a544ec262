"""What each of two ranks runs for test_torchrun.py: a converted model inside DistributedDataParallel."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import tensorhold.torch as tt

ROWS = 40


def models(ranks, **options):
    """Ours and PyTorch's. The ranks start with different weights, of which rank 0's count."""
    torch.manual_seed(ranks.rank)
    plain = nn.Sequential(nn.Embedding(ROWS, 4, padding_idx=0), nn.Linear(4, 1))
    ours = copy.deepcopy(plain)
    tt.convert(ours, ranks=ranks)
    return [DistributedDataParallel(model, **options) for model in (ours, plain)]


def batches(count):
    return torch.randint(
        ROWS, (count, 16), generator=torch.Generator().manual_seed(dist.get_rank())
    )


def compare(ours, plain):
    torch.testing.assert_close(*(model.module(torch.arange(ROWS)) for model in (ours, plain)))


def clipping_and_scaling_use_all_ranks_and_logging_uses_one(ranks):
    both, norms = models(ranks, gradient_as_bucket_view=True), []
    for model in both:
        optimizer, scaler = optim.Adagrad(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        norms.append([])
        for number, ids in enumerate(batches(6)):
            optimizer.zero_grad()
            factor = torch.inf if (number, ranks.rank) == (2, 1) else 1
            scaler.scale(factor * model(ids).square().sum()).backward()
            scaler.unscale_(optimizer)
            if ranks.rank == 0:
                nn.utils.get_total_norm([each.grad for each in model.parameters()])
            norms[-1] += [nn.utils.clip_grad_norm_(model.parameters(), 0.5)][: number != 2]
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(*norms)
    compare(*both)
    with pytest.raises(NotImplementedError, match="only way to clip"):
        nn.utils.clip_grad_value_(both[0].parameters(), 1)


def uneven_inputs_train_as_in_pytorch(ranks):
    for counts, options in [((0, 3), {}), ((4, 1), {"divide_by_initial_world_size": False})]:
        both = models(ranks)
        for model in both:
            optimizer = optim.Adagrad(model.parameters(), 0.1)
            with model.join(**options):
                for ids in batches(counts[ranks.rank]):
                    optimizer.zero_grad()
                    model(ids).square().sum().backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 5)
                    optimizer.step()
        compare(*both)
        for _ in range(2):
            ours = optim.SGD(both[0].parameters(), 0.1)
            both[0](batches(1)).sum().backward()
            ours.step()


def what_would_go_wrong_in_silence_raises(ranks):
    whole = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 1))
    tt.convert(whole)
    with pytest.raises(RuntimeError, match=r"own copy of table `0`.*`ranks="):
        DistributedDataParallel(whole)
    frozen = DistributedDataParallel(nn.Sequential(whole[0].requires_grad_(False), whole[1]))
    with pytest.raises(RuntimeError, match="own copy"):
        frozen.requires_grad_(True)(torch.tensor([1])).sum().backward()
    optimizer = optim.SGD(models(ranks)[0].parameters(), 1)
    assert tt.dense_state_dict(optimizer)["param_groups"]


def a_skipped_table_ends_in_an_error_that_names_our_call():
    dist.set_timeout(datetime.timedelta(seconds=3))
    ranks = tt.Ranks()
    dist.set_timeout(datetime.timedelta(seconds=100))
    model = nn.Embedding(2, 2)
    tt.convert(model, ranks=ranks)
    with pytest.raises(NotImplementedError, match="across ranks"):
        optim.SGD(model.parameters(), 1).state_dict()
    if ranks.rank == 0:
        with pytest.raises(RuntimeError, match=r"forward pass.*skipped a table"):
            model(torch.tensor([1]))
    dist.barrier()


dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
everyone = tt.Ranks()
clipping_and_scaling_use_all_ranks_and_logging_uses_one(everyone)
uneven_inputs_train_as_in_pytorch(everyone)
what_would_go_wrong_in_silence_raises(everyone)
a_skipped_table_ends_in_an_error_that_names_our_call()
print("passed", flush=True)
dist.destroy_process_group()
