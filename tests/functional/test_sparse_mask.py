"""`SparseMask`: how it is built, and that it means what its dense mask means wherever it is passed."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, create_mask, noop_mask

import fa_modules as fa
from fa_modules import SparseMask
from fa_modules.backends import chunked
from fa_modules.core import sparse_encoding
from fa_modules.core.sparse_layout import BIT_BLOCK_WORDS, table_words
from tests.functional.helpers import assert_close, loss_of, make_mask, make_qkv, on_routes, with_gradients
from tests.support.oracle import exact_attention, exact_weights
from tests.support.patterns import assert_describes, random_pattern

Q_LEN, K_LEN = 130, 140


@pytest.fixture(params=[1, 4, 1024], ids="pieces_of_{}".format)
def piece_blocks(request, monkeypatch):
    for name in ("CPU_PIECE_BLOCKS", "GPU_PIECE_BLOCKS"):
        monkeypatch.setattr(sparse_encoding, name, request.param)


@pytest.fixture
def few_blocks(monkeypatch, settings):
    """The chunked reference cuts the queries in four, not in dozens."""
    monkeypatch.setattr(chunked, "MIN_ROWS", 40)


def small_problem(device, batch=(1,), planes=(1, 1), **sizes):
    """Its four blocks are partial, hidden, full and partial, and query 3 sees nothing."""
    dense = make_mask(device, *planes, Q_LEN, K_LEN)
    dense[..., :128, 128:], dense[..., 128:, :128], dense[..., 3, :] = False, True, False
    return make_qkv(device, batch, Q_LEN, K_LEN, **{"heads": 1} | sizes), dense, SparseMask.from_dense(dense)


@pytest.mark.parametrize(
    "shape", [(2, 2, 257, 384), (1, 128, 129), (3, 1, 2, 1, 1), (1, 1, 0, 5), (0, 1, 5, 5)], ids=str
)
def test_from_dense(shape, piece_blocks, device):
    dense = random_pattern(*shape, device=device)
    mask = SparseMask.from_dense(dense)
    assert mask.shape == shape and mask.device == dense.device
    assert torch.equal(mask.to_dense(), dense)
    assert_describes(mask.words, dense)


def test_any_strides_and_nothing_repeated(device):
    dense = random_pattern(300, 2, 200, 1, device=device).permute(3, 1, 2, 0).expand(5, -1, -1, -1)
    mask = SparseMask.from_dense(dense)
    assert torch.equal(mask.to_dense(), dense) and mask.words.stride(0) == 0


def test_from_function(piece_blocks, device):
    documents, reach = torch.randint(3, (2, 300), device=device).sort().values, torch.tensor([5, 40, 400]).to(device)
    rule = and_masks(lambda b, h, q, k: documents[b][q] == documents[b, k], lambda b, h, q, k: q - k <= reach[h])
    mask = SparseMask.from_function(rule, 2, 3, 260, 300, device=device)
    assert_describes(mask.words, create_mask(rule, 2, 3, 260, 300, device))


def test_equal_blocks_are_stored_once_and_the_mask_is_never_whole(device, monkeypatch):
    pieces, encode = [], sparse_encoding._as_blocks
    monkeypatch.setattr(sparse_encoding, "GPU_PIECE_BLOCKS", sparse_encoding.CPU_PIECE_BLOCKS)
    monkeypatch.setattr(sparse_encoding, "_as_blocks", lambda x, **how: pieces.append(x.numel()) or encode(x, **how))
    mask = SparseMask.from_function(lambda b, h, q, k: q >= k, None, None, 2048, 2048, device=device)
    assert mask.words.numel() == table_words(2048, 2048) + 2 * BIT_BLOCK_WORDS
    assert max(pieces) == 2048**2 // 2
    assert repr(mask).endswith("blocks: 120 full, 16 partial, 120 hidden)")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rule",
    [lambda b, h, q, k: k // 1560 <= q // 1560, lambda b, h, q, k: (q - k).abs() % 3 == 0],
    ids=["frames", "dilated"],
)
def test_131072_tokens_take_under_a_gibibyte(rule, device):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = SparseMask.from_function(rule, 1, 1, 2**17, 2**17, device=device)
    assert torch.cuda.max_memory_allocated() - before < 2**30
    q, k = torch.zeros(2, 1, 2**17, 1, 16, device=device)
    queries = torch.tensor([0, 70_001, 2**17 - 1], device=device)
    seen = fa.attention_weights(q, k, queries=queries, mask=mask)[0, 0] > 0
    assert torch.equal(seen, rule(0, 0, queries[:, None], torch.arange(2**17, device=device)))


@pytest.mark.parametrize("block_size", [128, (64, 32)], ids=str)
def test_from_block_mask(block_size, device):
    def rule(b, h, q, k):
        return (q - k).abs() <= 70 + 100 * h + b

    mask = SparseMask.from_block_mask(create_block_mask(rule, 2, 2, 270, 300, device, block_size))
    assert torch.equal(mask.to_dense(), create_mask(rule, 2, 2, 270, 300, device))


def test_a_block_mask_hides_what_it_does_not_list(device):
    def lists(counts, indices):
        return (torch.tensor(x, dtype=torch.int32, device=device)[None, None] for x in (counts, indices))

    partial, full = lists([1, 0], [[1, 0], [1, 0]]), lists([0, 1], [[0, 1], [0, 1]])
    block_mask = BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=2, mask_mod=lambda b, h, q, k: k % 2 == q % 2)
    expected = [[0, 0, 1, 0], [0, 0, 0, 1], [1, 1, 0, 0], [1, 1, 0, 0]]
    assert SparseMask.from_block_mask(block_mask).to_dense()[0, 0].int().tolist() == expected


def test_samples_and_heads_that_share_a_block_masks_lists_may_differ(device):
    def rule(b, h, q, k):
        return k <= q + b - 2 * h

    shared = create_block_mask(rule, None, None, 7, 9, device)
    mask = SparseMask.from_block_mask(shared, batch=2, heads=3)
    assert torch.equal(mask.to_dense(), create_mask(rule, 2, 3, 7, 9, device))
    with pytest.raises(ValueError, match="heads must be the BlockMask's, 2, got 3"):
        SparseMask.from_block_mask(create_block_mask(rule, None, 2, 7, 9, device), batch=1, heads=3)


@pytest.mark.filterwarnings("error:The BlockMask")
def test_shared_lists_with_a_rule_that_tells_samples_apart_give_a_warning(device):
    lengths = torch.tensor([3, 7], device=device)
    padded = create_block_mask(lambda b, h, q, k: k < lengths[b], None, None, 7, 9, device)
    with pytest.warns(UserWarning, match="reads b.*pass batch="):
        SparseMask.from_block_mask(padded)
    assert SparseMask.from_block_mask(padded, batch=2).to_dense().sum((1, 2, 3)).tolist() == [21, 49]
    SparseMask.from_block_mask(create_block_mask(lambda b, h, q, k: k < lengths[q % 2], None, None, 7, 9, device))


def test_it_can_be_stored_copied_and_moved(device):
    _, dense, mask = small_problem(device)
    torch.save(mask, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    for other in (loaded, pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask), mask.to("cpu").to(device)):
        assert torch.equal(other.to_dense().to(device), dense)
    assert repr(loaded) == "SparseMask(shape=[1, 1, 130, 140], device='cpu', blocks: 1 full, 2 partial, 1 hidden)"
    assert repr(mask.to("meta")) == "SparseMask(shape=[1, 1, 130, 140], device='meta')"


def test_one_built_in_inference_mode_can_be_saved_for_a_backward(device):
    with torch.inference_mode():
        masks = SparseMask.from_dense(make_mask(device, 1, 4, 4)), SparseMask.from_function(noop_mask, 1, 1, 4, 4)
    assert not any(mask.words.is_inference() for mask in masks)


def test_results_beside_every_other_mask(device, settings, few_blocks):
    qkv, dense, mask = small_problem(device, planes=(1, 2), heads=2, kv_heads=1)
    for options in ({}, {"causal": "bottom_right", "key_mask": make_mask(device, 1, K_LEN), "return_lse": True}):
        actual = with_gradients(lambda *qkv: fa.attention(*qkv, mask=mask, **options, **settings), *qkv)  # noqa: B023
        assert_close(actual, with_gradients(lambda *qkv: exact_attention(*qkv, mask=dense, **options), *qkv))  # noqa: B023
        assert not actual[0][:, 3].any()


@on_routes("chunked", "kernels")
@pytest.mark.parametrize(("batch", "planes"), [((), (1,)), ((2, 2, 2), (2, 1, 2, 1))], ids=str)
def test_any_number_of_batch_dimensions(batch, planes, device, settings):
    qkv, dense = make_qkv(device, batch, heads=1), make_mask(device, *planes, 7, 9)
    actual = with_gradients(lambda *qkv: fa.attention(*qkv, mask=SparseMask.from_dense(dense), **settings), *qkv)
    assert_close(actual, with_gradients(lambda *qkv: exact_attention(*qkv, mask=dense), *qkv))


def test_the_fallback_writes_out_a_long_mask_in_chunks(device, no_kernels, monkeypatch):
    from fa_modules import reference

    rows, dense_rows = [], reference.dense_rows
    monkeypatch.setattr(reference, "dense_rows", lambda *given: rows.append(len(given[1])) or dense_rows(*given))
    monkeypatch.setattr(chunked, "GPU_BLOCK_SCORES", chunked.CPU_BLOCK_SCORES)
    mask = SparseMask.from_function(lambda b, h, q, k: q == k, 1, 1, 4200, 4200, device=device)
    q = torch.randn(1, 4200, 1, 8, device=device)
    assert torch.equal(fa.attention(q, q, q, mask=mask), q)
    assert sum(rows) == 4200 and max(rows) < 256


def test_maps_and_the_sdpa_wrapper(device):
    (q, k, v), dense, mask = small_problem(device, planes=(1,))
    out = fa.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, precision="fp32")
    assert_close(out.transpose(1, 2), exact_attention(q, k, v, mask=dense))
    weights = fa.attention_weights(q[0], k[0], queries=[129, 3, 7], mask=mask)
    assert_close(weights, exact_weights(q[0], k[0], mask=dense)[0][:, [129, 3, 7]])


def test_blocks_and_their_audit(device):
    _, dense, mask = small_problem(device)
    x, context = (torch.randn(1, length, 16, device=device) for length in (Q_LEN, K_LEN))
    cross, square = fa.CrossAttention(16, 16, 2, precision="fp32").to(device), dense[..., :Q_LEN]
    own = fa.SelfAttention(16, 2, precision="fp32").to(device)
    assert_close(cross(x, context, mask=mask), cross(x, context, mask=dense))
    assert_close(own(x, mask=SparseMask.from_dense(square)), own(x, mask=square))
    ours, theirs = (fa.audit(cross, lambda m=m: cross(x, context, mask=m).square().sum()) for m in (mask, dense))
    assert ours.ok and ours.layers[0].largest_score == theirs.layers[0].largest_score


@on_routes("fallback", "chunked", "kernels")
def test_torch_func(device, settings):
    (q, k, v), dense = make_qkv(device, (2,), heads=1), make_mask(device, 2, 1, 7, 9)

    def derivatives(attend, mask, **settings):
        def loss(q, k, v, mask):
            return loss_of(attend(q, k, v, mask=mask, **settings))

        per_sample = torch.vmap(torch.func.grad(loss, (0, 1, 2)))(q, k, v, mask)
        return per_sample, torch.func.jvp(torch.func.grad(lambda q: loss(q, k, v, mask)), (q,), (q.flip(0),))

    assert_close(
        derivatives(fa.attention, SparseMask.from_dense(dense), **settings), derivatives(exact_attention, dense)
    )


@on_routes("fallback", "chunked", "kernels")
def test_compiled_with_other_patterns_and_lengths(device, settings):
    torch.compiler.reset()
    attend = torch.compile(
        lambda *qkv, mask: fa.attention(*qkv, mask=mask, **settings), backend="aot_eager", fullgraph=True
    )
    for q_len, stance in ((7, "default"), (7, "fail_on_recompile"), (8, "default"), (11, "fail_on_recompile")):
        qkv, dense = make_qkv(device, (1,), q_len, heads=1), make_mask(device, 1, 1, q_len, 9)
        mask = SparseMask.from_dense(dense)
        with torch.compiler.set_stance(stance):
            actual = with_gradients(lambda *qkv: attend(*qkv, mask=mask), *qkv)  # noqa: B023
        assert_close(actual, with_gradients(lambda *qkv: exact_attention(*qkv, mask=dense), *qkv))  # noqa: B023


def test_an_exported_program_takes_it_and_checks_its_lengths(device):
    class Layer(nn.Module):
        def forward(self, q, mask):
            return fa.attention(q, q, q, mask=mask, precision="fp32")

    q, dense = torch.randn(1, 7, 1, 16, device=device), make_mask(device, 1, 1, 7, 7)
    program = torch.export.export(Layer(), (q, SparseMask.from_dense(~dense))).module()
    assert_close(program(q, SparseMask.from_dense(dense)), exact_attention(q, q, q, mask=dense))
    with pytest.raises(ValueError, match="tree spec"):
        program(q, SparseMask.from_dense(dense[..., :6]))


@pytest.mark.gpu
@pytest.mark.parametrize("is_sparse", [True, False], ids=["sparse", "bool"])
def test_in_a_cuda_graph(is_sparse, device):
    """A bool mask is read anew at each replay."""
    qkv = make_qkv(device, (2,), 2000, 2100, heads=8, dim=64, dtype=torch.bfloat16)
    dense = random_pattern(1, 1, 2000, 2100, device=device)
    mask = SparseMask.from_dense(dense) if is_sparse else dense
    graphed = torch.cuda.make_graphed_callables(lambda *qkv: fa.attention(*qkv, mask=mask, backend="flash"), tuple(qkv))
    if not is_sparse:
        dense.logical_not_()
    qkv = make_qkv(device, (2,), 2000, 2100, heads=8, dim=64, dtype=torch.bfloat16)
    exact = with_gradients(lambda *qkv: exact_attention(*qkv, mask=dense), *qkv)
    assert_close(with_gradients(graphed, *qkv), exact, 1e-2)


@pytest.mark.parametrize("shape", [(2, 2, 7, 8), (2, 2, 1, 9), (3, 1, 7, 9), (1, 3, 7, 9), (2, 7, 9)], ids=str)
def test_a_wrong_size_is_named_beside_the_right_one(shape, device):
    qkv = make_qkv(device)
    fa.attention(*qkv, mask=SparseMask.from_dense(make_mask(device, 2, 2, 7, 9)))  # whose plan must not be reused
    for function in (fa.attention, fa.explain):
        with pytest.raises(ValueError, match=r"mask must have the shape .* = \[2, 2, 7, 9\]") as error:
            function(*qkv, mask=SparseMask.from_dense(make_mask(device, *shape)))
        assert str(error.value).endswith(f"got a SparseMask of {list(shape)}")


def test_other_wrong_calls(device):
    (q, k, v), _, mask = small_problem(device)
    with pytest.raises(ValueError, match=rf"^mask must be on q's device, {q.device}, got meta; move it with mask.to"):
        fa.attention(q, k, v, mask=mask.to("meta"))
    with pytest.raises(TypeError, match="q must be a tensor"):
        fa.attention(None, k, v, mask=mask)
    with pytest.raises(TypeError, match="bias must be a tensor, got SparseMask"):
        fa.attention(q, k, v, bias=mask)
    with pytest.raises(TypeError, match="a packed call takes no SparseMask"):
        fa.varlen_attention(q[0], k[0], v[0], *torch.tensor([[0, Q_LEN], [0, K_LEN]], device=device), mask=mask)
    with pytest.raises(TypeError, match=r"got BlockMask: convert it with SparseMask\.from_block_mask"):
        fa.attention(q, k, v, mask=create_block_mask(lambda b, h, q, k: q >= k, 1, 1, Q_LEN, K_LEN, device))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: SparseMask.from_dense(torch.ones(1, 4, 4)), TypeError, "must be bool, got torch.float32"),
        (lambda: SparseMask.from_dense(torch.ones(4, 4).bool()), ValueError, r"got \[4, 4\]; mask\[None, None\]"),
        (lambda: SparseMask.from_dense(torch.ones(1, 4, 4, device="meta").bool()), ValueError, "the meta device"),
        (lambda: SparseMask.from_function(torch.ones(4, 4), 1, 1, 4, 4), TypeError, "must be a function"),
        (lambda: SparseMask.from_function(lambda b, h, q, k: q - k, 1, 1, 4, 4), TypeError, "got torch.int64"),
        (lambda: SparseMask.from_function(lambda b, h, q, k: True, 1, 1, 4, 4), TypeError, "bool tensor.* got bool"),
        (lambda: SparseMask.from_function(lambda b, h, q, k: q > k, 1, 1, 4.0, 4), TypeError, "q_len must be an int"),
        (lambda: SparseMask.from_function(lambda b, h, q, k: q > k, -1, 1, 4, 4), ValueError, "batch must be at least"),
        (lambda: SparseMask.from_function(lambda b, h, q, k: (q > k).to("meta"), 1, 1, 4, 4), ValueError, "on meta, "),
        (lambda: SparseMask.from_block_mask(torch.ones(1, 4, 4)), TypeError, "BlockMask, got Tensor"),
    ],
)
def test_wrong_ways_to_build_one(build, error, message):
    with pytest.raises(error, match=message):
        build()
