import pytest
import torch

from agentsched.attention import attention
from agentsched.core.errors import InputError

Q, KV = torch.ones(2, 4, 5, 8), torch.ones(2, 2, 5, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q.numpy()}, "q must be a torch tensor"),
        ({"v": None}, "v must be a torch tensor"),
        ({"k": KV.to_sparse()}, "dense"),
        ({"q": Q[0]}, r"\(batch, heads, length, dim\)"),
        ({"q": Q.double(), "k": KV.double(), "v": KV.double()}, "float64"),
        ({"q": Q.int()}, "int32"),
        ({"v": KV.half()}, "one type"),
        ({"k": KV.to("meta")}, "one device"),
        ({"v": KV[:, :, :4]}, "must agree"),
        ({"q": Q[:1]}, "batch of 1"),
        ({"q": Q[..., :7]}, "head size"),
        ({"q": Q[..., :0], "k": KV[..., :0]}, "head size"),
        ({"q": Q[:, :3]}, "multiple"),
        ({"k": KV[:, :0], "v": KV[:, :0]}, "multiple"),
        ({"k": KV[:, :, :0], "v": KV[:, :, :0], "causal": False}, "empty"),
        ({"k": KV[:, :, :4], "v": KV[:, :, :4]}, "aligned"),
        ({"k": KV[:, :, :4], "v": KV[:, :, :4], "causal": False, "window": 2}, "aligned"),
        ({"causal": torch.ones(5, 5)}, "causal"),
        ({"window": 0}, "window"),
        ({"window": 2.5}, "window"),
        ({"window": True}, "window"),
        ({"scale": float("nan")}, "scale"),
        ({"scale": 1e39}, "scale"),
        ({"scale": -(10**400)}, "scale"),
        ({"causal": Q.numpy().all()}, "not a numpy.bool"),
        ({"scale": "1"}, "scale"),
        ({"lengths": 5}, "list of whole numbers"),
        ({"lengths": [2.0, 3]}, "list of whole numbers"),
        ({"lengths": [-1, 3]}, "negative"),
        ({"lengths": [1, 2, 2]}, "3 sequences"),
        ({"lengths": [6, 1]}, "needs 6 positions"),
        ({"key_lengths": [5, 5]}, "needs lengths"),
        ({"q": Q[:, :, :3], "lengths": [3, 3]}, "needs key_lengths"),
        ({"lengths": [3, 3], "key_lengths": [3, 2]}, "aligned"),
        ({"lengths": [3, 3], "key_lengths": [3, 0], "causal": False}, "no keys"),
        ({"q": Q[:1], "k": KV[:1], "v": KV[:1], "lengths": [1, 1], "key_lengths": [2]}, "key_lengths has 1"),
        ({"threads": 0}, "threads"),
        ({"threads": 10**6}, "threads"),
    ],
)
def test_a_mistake_is_named_in_one_line(change, message):
    with pytest.raises(InputError, match=message) as raised:
        attention(**{"q": Q, "k": KV, "v": KV, **change})
    assert "\n" not in str(raised.value)


def test_nothing_in_gives_nothing_out():
    assert attention(Q[:, :, :0], KV, KV).shape == (2, 4, 0, 8)
    assert attention(Q[:0], KV[:0], KV[:0]).shape == (0, 4, 5, 8)


@pytest.mark.parametrize(
    "change",
    [
        {"q": Q.double()},
        {"q": Q[0]},
        {"q": Q[:1], "out": Q[:1].clone()},
        {"k": KV[..., :7]},
        {"v": KV[:, :, :4]},
        {"k": KV[:, :0], "v": KV[:, :0]},
        {"k": KV[:, :, :4], "v": KV[:, :, :4]},
        {"out": Q[:, :, :4].clone()},
        {"window": -1},
        {"threads": 0},
        {"isa": "mmx"},
        {"out": Q.half()},
        {"caches": (0, 1, 1)},
        {"without": ["magic"]},
        {"causal": False, "bounds": torch.tensor([0, 6]).expand(2, 5, 2)},
        {"causal": False, "bounds": torch.tensor([-1, 2]).expand(2, 5, 2)},
        {"causal": False, "bounds": torch.tensor([3, 2]).expand(2, 5, 2)},
        {"causal": False, "bounds": torch.tensor([0, 2]).expand(2, 4, 2)},
    ],
)
def test_the_extension_guards_itself(extension, change):
    call = {"q": Q, "k": KV, "v": KV, "out": Q.clone()}
    call |= {"causal": True, "scale": 1.0, "window": 0, "threads": 1, "isa": "portable"}
    extension.attend(**call)
    with pytest.raises((TypeError, ValueError)):
        extension.attend(**call | change)
