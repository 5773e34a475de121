"""Every backend that this CPU can run, against the definition in float64."""

import random

import pytest
import torch

from agentsched.attention import attention

pytestmark = pytest.mark.usefixtures("every_backend")

TOLERANCE = 2e-5
# 1, primes, and both sides of a vector, a strip, a tile and a block.
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 47, 48, 49, 63, 64, 65, 97, 127, 128, 129, 193]
DIMS = [1, 3, 8, 17, 32, 48, 64, 80, 100, 128, 256]


@pytest.fixture(autouse=True)
def one_torch_thread():
    # Hundreds of tiny parallel operations crawl on a busy machine.
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def reference(q, k, v, causal=True, scale=None, window=None):
    group = q.shape[1] // k.shape[1]
    k, v = (tensor.double().repeat_interleave(group, dim=1) for tensor in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    keys = k.shape[2]
    age = torch.arange(keys - q.shape[2], keys)[:, None] - torch.arange(keys)
    if causal:
        scores = scores.masked_fill(age < 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(age.abs() >= window, -torch.inf)
    return scores.softmax(-1) @ v


def operands(queries, keys=None, *, batch=1, heads=9, kv_heads=3, dim=64, value_dim=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    keys = keys or queries
    shapes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)]
    return [torch.randn(batch, *shape, generator=generator) for shape in shapes]


def check(q, k, v, tolerance=TOLERANCE, threads=None, **options):
    out = attention(q, k, v, threads=threads, **options)
    expected = reference(q, k, v, **options)
    case = f"q {q.shape} {q.stride()}, k {k.shape} {k.stride()}, v {v.shape} {v.stride()}, {options}"
    assert (out.shape, out.dtype) == (expected.shape, q.dtype), case
    assert (out - expected).abs().max() <= tolerance, case


def scattered(tensor, rng):
    """The same numbers with the axes stored in any order, and NaN in every gap around them."""
    order = rng.sample(range(4), 4) if rng.random() < 0.4 else [*rng.sample(range(3), 3), 3]
    stored = tensor.permute(order)
    store = torch.full([size + 2 for size in stored.shape], torch.nan)
    inside = store[1:-1, 1:-1, 1:-1, 1:-1].copy_(stored)
    return inside.permute([order.index(axis) for axis in range(4)])


@pytest.mark.parametrize("seed", range(3))
def test_random_problems(seed):
    rng = random.Random(seed)
    for _ in range(40):
        keys, kv_heads, dim = rng.choice(LENGTHS), rng.randint(1, 3), rng.choice(DIMS)
        tensors = operands(
            rng.choice([keys, rng.randint(1, keys)]),
            keys,
            batch=rng.randint(1, 2),
            heads=kv_heads * rng.choice([1, 2, 3, 4, 7]),
            kv_heads=kv_heads,
            dim=dim,
            value_dim=rng.choice([dim, dim, rng.choice(DIMS)]),
            seed=rng.getrandbits(32),
        )
        check(
            *(scattered(tensor, rng) if rng.random() < 0.5 else tensor for tensor in tensors),
            causal=rng.random() < 0.6,
            window=rng.choice([None, rng.choice(LENGTHS)]),
            scale=rng.choice([None, rng.uniform(-1, 1) * dim**-0.5]),
            threads=rng.choice([1, 1, 1, 2, 3]),
        )


def test_tile_edges_on_the_default_shape():
    for length in LENGTHS:
        check(*operands(length))


@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"window": 70}, {"causal": False, "window": 200}], ids=str
)
def test_tasks_of_many_tiles(options):
    check(*operands(701, heads=2, kv_heads=1, dim=32), **options)


def test_a_long_context_does_not_drift():
    q, k, v = operands(5, 20_011, heads=2, kv_heads=1, dim=32)
    check(q, k, v + 1)


def test_more_queries_than_keys_without_a_mask():
    check(*operands(70, 9), causal=False)


def test_more_heads_in_a_group_than_rows_in_a_tile():
    check(*operands(19, heads=71, kv_heads=1, dim=16))


def test_chunks_equal_one_pass():
    q, k, v = operands(150)
    bounds = [(0, 1), (1, 64), (64, 149), (149, 150)]
    chunks = [attention(q[:, :, a:b], k[:, :, :b], v[:, :, :b]) for a, b in bounds]
    torch.testing.assert_close(torch.cat(chunks, dim=2), attention(q, k, v), rtol=0, atol=TOLERANCE)


def test_a_window_of_one_returns_each_own_value():
    q, k, v = operands(131, heads=3)
    torch.testing.assert_close(attention(q, k, v, window=1), v, rtol=0, atol=1e-6)


def test_a_window_wider_than_any_integer_type():
    q, k, v = operands(20)
    assert torch.equal(attention(q, k, v, window=10**30), attention(q, k, v))


def test_a_scale_of_zero_averages():
    check(*operands(70), scale=0.0)


@pytest.mark.parametrize("size", [1e3, 1e15])
@pytest.mark.parametrize("window", [None, 9])
def test_very_large_logits_pick_one_key(size, window):
    _, _, v = operands(140, heads=1, kv_heads=1)
    ranks = torch.randperm(140, generator=torch.Generator().manual_seed(0)).view(1, 1, 140, 1)
    for offset in (0, -70, -200):  # all positive, mixed, all negative
        check(torch.full((1, 1, 140, 1), size), (ranks + offset) * size, v, window=window)


def test_hidden_keys_have_no_weight_at_all():
    q, k, v = operands(50)
    before = attention(q, k, v)
    k[:, :, 37:] *= 1e6
    v[:, :, 37:] = 1e35
    assert torch.equal(attention(q, k, v)[:, :, :37], before[:, :, :37])


def test_nan_in_a_query_reaches_its_row_only():
    q, k, v = operands(70)
    q[0, 4, 66, 2] = torch.nan
    assert torch.equal(attention(q, k, v).isnan().all(-1), q.isnan().any(-1))


def test_a_call_inherits_nothing_from_the_one_before():
    attention(*(tensor * torch.nan for tensor in operands(130, dim=80)))
    check(*operands(13, dim=17))


def test_broadcast_operands():
    q, k, v = operands(33, kv_heads=1)
    check(q.expand(2, -1, -1, -1), k.expand(2, 3, -1, -1), v.expand(2, 3, -1, -1))


def test_inputs_are_left_alone():
    tensors = operands(50)
    attention(*tensors)
    assert all(map(torch.equal, tensors, operands(50)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_half_types(dtype, tolerance):
    check(*(tensor.to(dtype) for tensor in operands(67)), tolerance=tolerance)


def test_gradients_flow():
    q, k, v = operands(9, 20)
    q.requires_grad_()
    (ours,) = torch.autograd.grad(attention(q, k, v).sum(), q)
    (expected,) = torch.autograd.grad(reference(q, k, v).sum(), q)
    torch.testing.assert_close(ours, expected, rtol=0, atol=TOLERANCE)
    with torch.inference_mode():
        check(q, k, v)
