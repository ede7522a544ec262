"""The state of a model and of its optimiser, with no call of ours."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint.state_dict
from torch import nn, optim
from twins import agree, batches, fit, loss_of, plain_model, weights

import tensorhold as th
import tensorhold.torch as tt

LIMITS = {"dtype": "bfloat16", "max_rows": 20, "evict_by": "frequency", "admit_after": 2}


def build(**settings):
    model = plain_model()
    return tt.convert(model, **{**LIMITS, **settings}), model, optim.AdamW(model.parameters(), 0.1)


def train(model, optimizer, seed):
    """Its ids are beyond what a float holds."""
    for ids in batches(5, seed):
        optimizer.zero_grad()
        loss_of(model, 2**60 + ids * seed).backward()
        optimizer.step()
    return model.state_dict()


def resume(path, optimizer_first):
    _, model, optimizer = build()
    loads = [*zip((model, optimizer), torch.load(path, weights_only=True), strict=True)]
    for part, state in loads[:: -1 if optimizer_first else 1]:
        part.load_state_dict(state)
    return train(model, optimizer, 2)


def test_a_fresh_process_resumes_to_the_same_bits_in_either_order(tmp_path):
    _, model, optimizer = build()
    train(model, optimizer, 1)
    torch.save([model.state_dict(), optimizer.state_dict()], path := tmp_path / "state.pt")
    code = (
        "import sys, torch; from test_checkpoints import resume; path = sys.argv[1];"
        "torch.save([resume(path, first) for first in (False, True)], path)"
    )
    subprocess.run([sys.executable, "-B", "-c", code, path], cwd=Path(__file__).parent, check=True)
    expected = train(model, optimizer, 2)
    torch.testing.assert_close(torch.load(path), [expected] * 2, atol=0, rtol=0)


def test_each_state_loads_alone_as_in_pytorch():
    def program(model):
        optimizer = optim.Adagrad(model.parameters(), 0.1)
        fit(model, optimizer)
        best, state = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        for seed, load in enumerate(
            [lambda: model.load_state_dict(best), lambda: optimizer.load_state_dict(state)]
        ):
            fit(model, optimizer, 3, seed)
            load()
        fit(model, optimizer)

    agree(program)


def test_the_codes_limits_win_and_a_table_that_the_checkpoint_lacks_stays(store):
    store.add_table("old", 1, max_rows=2)
    state = tt.StoreOptimizer(store).state_dict()

    later = th.EmbeddingStore()
    new = later.add_table("new", 1, init=th.Zeros(), optimizer=th.Adagrad(1), evict_idle=9)
    old = later.add_table("old", 1, max_rows=5)
    module, optimizer = tt.Embedding(new), tt.StoreOptimizer(later)
    for gradient in [3, 4]:
        (gradient * module([1])).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(state)
    assert (old.config.max_rows, new.config.evict_idle) == (5, 9)
    assert module([1]).item() == pytest.approx(-1.8)


def test_loading_many_tables_is_one_step_that_makes_no_row_idle():
    model = nn.ModuleList([nn.Sequential(nn.Embedding(2, 2)) for _ in range(5)])
    state, seen = {key: value + 1 for key, value in model.state_dict().items()}, []
    store = tt.convert(model, evict_idle=1)
    del state["4.0.weight"]
    model[0][0].register_load_state_dict_pre_hook(lambda *_: seen.append("before"))
    handle = model.register_load_state_dict_post_hook(lambda *_: seen.append(store.snapshot().step))
    assert model.load_state_dict(state, strict=False).missing_keys == ["4.0.weight"]
    handle.remove()
    model.load_state_dict(state, strict=False)
    assert seen == ["before", 2, "before"]
    torch.testing.assert_close({key: weights(model)[key] for key in state}, state)
    assert len(model[4].state_dict()["0.ids"]) == 2


@pytest.mark.parametrize("duplicate", ["deepcopy", "save"])
def test_a_copy_of_a_model_and_its_optimiser_goes_on_alone_to_the_same_bits(duplicate):
    _, model, optimizer = build()
    train(model, optimizer, 1)
    if duplicate == "save":
        torch.save((model, optimizer), file := io.BytesIO())
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        twin = copy.deepcopy((model, optimizer))
    expected = train(model, optimizer, 2)
    torch.testing.assert_close(train(*twin, 2), expected, atol=0, rtol=0)


def test_a_run_resumes_from_a_folder_that_has_its_dense_weights(tmp_path):
    store, model, optimizer = build()
    tt.publish_dense(model)
    train(model, optimizer, 1)
    store.save(tmp_path)
    state = copy.deepcopy(tt.dense_state_dict(optimizer))
    assert "tensorhold" not in state["param_groups"][0]

    restored, resumed = th.EmbeddingStore.restore(tmp_path), plain_model()
    tt.convert(resumed, store=restored, **LIMITS)
    dense = {name: torch.from_numpy(array) for name, array in restored.snapshot().dense.items()}
    assert sorted(dense) == ["1.bias", "1.weight"]
    resumed.load_state_dict(dense, strict=False)
    (again := optim.AdamW(resumed.parameters())).load_state_dict(state)
    torch.testing.assert_close(train(resumed, again, 2), train(model, optimizer, 2), atol=0, rtol=0)

    store.step(model.state_dict())
    assert sorted(store.snapshot().dense) == ["1.bias", "1.weight"]


def test_a_dense_optimisers_state_from_before_tables_were_parameters_migrates():
    def program(migrates):
        model = plain_model()
        sparse = tt.StoreOptimizer(tt.convert(model))
        dense = optim.Adam(model[1].parameters(), 0.1)
        for seed in range(4):
            if migrates and seed == 2:
                state, dense = dense.state_dict(), optim.Adam(model.parameters())
                with pytest.raises(ValueError, match="migrate_optimizer_state"):
                    dense.load_state_dict(state)
                dense.load_state_dict(tt.migrate_optimizer_state(dense, state))
            fit(model, dense, 1, seed)
            sparse.step()
        return model.state_dict()

    torch.testing.assert_close(program(True), program(False), atol=0, rtol=0)


def test_states_that_cannot_work_are_refused_by_name():
    plain, (_, model, optimizer) = plain_model(), build()
    fit(plain, theirs := optim.AdamW(plain.parameters()))
    with pytest.raises(NotImplementedError, match=r"state of a torch\.nn\.Embedding"):
        optimizer.load_state_dict(theirs.state_dict())
    with pytest.raises(NotImplementedError, match=r"torch\.distributed\.checkpoint"):
        torch.distributed.checkpoint.state_dict.get_model_state_dict(model)
