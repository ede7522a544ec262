import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorhold as th

quantized = torch.ops.quantized
PACKING = {
    "int8": (quantized.embedding_bag_byte_prepack, quantized.embedding_bag_byte_unpack),
    "int4": (quantized.embedding_bag_4bit_prepack, quantized.embedding_bag_4bit_unpack),
}


def holding(rows, ids=None, name="items"):
    store = th.EmbeddingStore()
    table = store.add_table(name, np.shape(rows)[1])
    with store.writer() as writer:
        writer.assign(table, np.arange(len(rows)) if ids is None else ids, rows)
    store.step()
    return store, table


def tensors(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header.pop("__metadata__", None)
    return {
        name: (of["dtype"], of["shape"], data[end:][slice(*of["data_offsets"])])
        for name, of in header.items()
    }


@pytest.mark.parametrize("dtype", PACKING)
@pytest.mark.parametrize("dim", [2, 16, 64, 102])
def test_quantised_rows_are_pytorchs(tmp_path, dtype, dim):
    random = np.random.default_rng(1)
    rows = random.standard_normal((3000, dim)) * 10 ** random.uniform(-5, 3, (3000, 1))
    rows[0], rows[1], rows[2:500] = 0, 0.3, rows[2:500] + 1
    store, table = holding(rows := rows.astype(np.float32))
    store.save(tmp_path / "model")
    packed = PACKING[dtype][0](torch.from_numpy(rows))
    store.snapshot().export_to(table, tmp_path / "items.safetensors", dtype=dtype)
    assert tensors(tmp_path / "items.safetensors")["weights"] == (
        "U8",
        [*packed.shape],
        packed.numpy().tobytes(),
    )
    for cache in None, tmp_path / "cache":
        follower = th.StoreFollower(tmp_path / "model", cache=cache, dtype=dtype)
        served = follower.snapshot().export(follower.table("items"))[1]
        np.testing.assert_array_equal(served, PACKING[dtype][1](packed))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_rounded_as_pytorch_rounds_them(tmp_path, dtype):
    rows = torch.randn(100, 7, generator=torch.manual_seed(1))
    holding(rows)[0].save(tmp_path)
    follower = th.StoreFollower(tmp_path, dtype=dtype)
    np.testing.assert_array_equal(
        follower.snapshot().export(follower.table("items"))[1], rows.to(dtype).float()
    )
    with pytest.raises(ValueError, match="int8 or int4"):
        th.StoreFollower(tmp_path, dtype="uint8")


def test_top_k_takes_one_query_or_many_and_masks_what_a_query_lacks():
    store, table = holding([[1, 0], [3, 1], [2, 5]], [7, -8, 9])
    snapshot = store.snapshot()
    ids, scores = snapshot.top_k(table, torch.tensor([1.0, 0]), 2, exclude={9})
    assert (type(ids), ids.tolist(), scores.tolist()) == (np.ndarray, [-8, 7], [3, 1])
    ids, scores = snapshot.top_k(
        table, [[0, 2], [2, 0]], 2, metric="cosine", exclude=[[], np.array([-8, 9])]
    )
    assert (ids.tolist(), scores[1].tolist()) == ([[9, -8], [7, None]], [1, -np.inf])
    with pytest.raises(TypeError, match="masked"):
        snapshot.lookup(table, ids)
    assert snapshot.top_k(table, np.empty((0, 2)), 3)[0].shape == (0, 3)
    for arguments, cause in [
        ({"k": 0}, "`k`"),
        ({"metric": "l2"}, "dot or cosine"),
        ({"queries": [[1, 2, 3]]}, "shape"),
        ({"queries": [[1, np.nan]]}, "holds a NaN"),
        ({"exclude": [7]}, "one list of ids for each"),
        ({"exclude": [[7], [9]]}, "one list of ids for each"),
    ]:
        with pytest.raises(ValueError, match=cause):
            snapshot.top_k(table, **{"queries": [[1, 2]], "k": 1, **arguments})


def test_a_follower_tells_its_changes_and_its_health(tmp_path):
    (model := tmp_path / "model").mkdir()
    follower = th.StoreFollower(model, cache=tmp_path / "cache")
    assert (follower.step, follower.save_age, follower.last_error) == (None, None, None)
    store, table = holding(np.ones((4, 2)), [1, 2, 3, -4])
    store.save(model)
    follower.poll()
    older = follower.snapshot()
    with store.writer() as writer:
        writer.assign(table, [1, 2, 5], [[1, 1], [0, 1], [0, 0]])
        writer.remove(table, [-4])
    store.step()
    store.save(model)
    (file,) = model.glob("000000000002*rows*")
    file.rename(tmp_path / "aside")
    with pytest.raises(FileNotFoundError):
        follower.poll()
    assert follower.step == 1 and file.name in follower.last_error and follower.save_age >= 0
    (tmp_path / "aside").rename(file)
    assert follower.poll() and (follower.step, follower.last_error) == (2, None)
    changes = follower.snapshot().changes(follower.table("items"), since=older)
    assert [ids.tolist() for ids in changes] == [[2, 5], [-4]]


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tensorhold", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
    )
    return done.returncode, done.stdout + done.stderr


def test_the_command_inspects_verifies_and_exports(tmp_path):
    model, name = tmp_path / "model", "é\x1b[2J\nitems\u202e"
    store, table = holding(np.ones((1500, 2)), name=name)
    store.save(model, {"note": "a\rb"})
    store.reconfigure(table, max_rows=1200)
    store.step()
    store.save(model, {"note": "\x07"})

    status, text = command("inspect", model)
    assert status == 0 and all(each.isprintable() for each in text.split("\n"))
    assert all(
        part in text
        for part in [r"é\x1b[2J\nitems\u202e", "1,200", "max_rows=1200", "delta", r"\x07"]
    )
    saves = json.loads(command("inspect", model, "--json")[1])["saves"]
    assert [
        (save["step"], save["tables"][0]["rows"], save["tables"][0]["name"]) for save in saves
    ] == [(1, 1500, name), (2, 1200, name)]

    out = tmp_path / "out.safetensors"
    assert command("export", model, name, out, "--dtype", "float16")[0] == 0
    assert tensors(out)["weights"][:2] == ("F16", [1200, 2])
    assert command("verify", model)[0] == 0
    (file,) = model.glob("000000000002*rows*")
    file.write_bytes(b"")
    status, text = command("verify", model)
    assert status == 1 and file.name in text and "The newest sound step is 1." in text
    assert command("export", model, name, out, "--step", 1)[0] == 0 and tensors(out)["ids"][1] == [
        1500
    ]

    for arguments in ["inspect", tmp_path / "typo"], ["export", model, "users", out, "--step", 1]:
        status, text = command(*arguments)
        assert status == 1 and text.startswith("error: there is no ") and text.count("\n") == 1
    assert not (tmp_path / "typo").exists()


def test_an_error_from_progress_ends_a_verification(tmp_path):
    holding([[1.0]])[0].save(tmp_path)
    with pytest.raises(ZeroDivisionError):
        th.StoreFolder(tmp_path).verify(lambda done, _: 1 / done)
