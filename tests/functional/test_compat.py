import pytest
import torch

from fa_modules import compat
from tests.functional.helpers import assert_close, make_mask, make_qkv, on_routes
from tests.support.oracle import exact_attention, exact_varlen_attention


@on_routes("fallback", "kernels")
def test_the_corner_is_bottom_right_with_or_without_a_causal_mask(settings, device):
    q, k, v = make_qkv(device)
    exact = exact_attention(q, k, v, causal="bottom_right", scale=0.3)
    assert_close(compat.flash_attn_func(q, k, v, 0.0, 0.3, True, **settings), exact)

    slopes = torch.rand(2, device=device)
    out, lse, _ = compat.flash_attn_kvpacked_func(
        q,
        torch.stack([k, v], 2),
        window_size=(-1, 1),
        softcap=2.0,
        alibi_slopes=slopes,
        return_attn_probs=True,
        **settings,
    )
    aligned = torch.nn.functional.pad(q, (0, 0, 0, 0, 2, 0))
    exact_out, exact_lse = exact_attention(
        aligned, k, v, window=(None, 1), softcap=2.0, alibi_slopes=slopes, return_lse=True
    )
    assert_close([out, lse], [exact_out[:, 2:], exact_lse[..., 2:]])


@pytest.mark.parametrize(("version", "corner"), [("varlen", "bottom_right"), ("unpadded", "top_left")])
def test_packed_functions_keep_their_versions_corner(version, corner):
    q, k, v = make_qkv("cpu", ())
    offsets = torch.tensor([0, 2, 7]), torch.tensor([0, 5, 9])
    exact = exact_varlen_attention(q, k, v, *offsets, causal=corner)
    assert_close(getattr(compat, f"flash_attn_{version}_func")(q, k, v, *offsets, 5, 5, 0.0, None, True), exact)
    stacked = getattr(compat, f"flash_attn_{version}_kvpacked_func")
    assert_close(stacked(q, torch.stack([k, v], 1), *offsets, 5, 5, 0.0, causal=True), exact)


@pytest.mark.parametrize("version", ["varlen", "unpadded"])
def test_unpad_attend_pad(version):
    qkv, mask = torch.randn(3, 6, 3, 2, 8), make_mask("cpu", 3, 6).int()
    tokens, indices, cu_seqlens, max_seqlen, used = compat.unpad_input(qkv, mask)
    assert used.tolist() == mask.sum(1).tolist() and max_seqlen == used.max()
    assert torch.equal(compat.index_first_axis(qkv.flatten(0, 1), indices), tokens)
    out = getattr(compat, f"flash_attn_{version}_qkvpacked_func")(tokens, cu_seqlens, max_seqlen, 0.0)
    assert_close(compat.pad_input(out, indices, 3, 6), exact_attention(*qkv.unbind(2), key_mask=mask, query_mask=mask))


MOVES = {
    "pad_input": lambda x, indices: compat.pad_input(x, indices, 1, 3),
    "index_first_axis": compat.index_first_axis,
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("wrong", [-1, 3])
def test_indices_out_of_range_raise_or_give_nan(move, wrong, device):
    x, right, indices = torch.ones(3, 2), torch.tensor([2, 0, 1]), torch.tensor([0, 1, wrong])
    for tokens in (x, x.long().to(device)):
        with pytest.raises(ValueError, match=f"indices must lie among the 3 rows, got {wrong}"):
            move(tokens, indices.to(tokens.device))
    unread = move if device.type == "cuda" else torch.compile(move, backend="eager", fullgraph=True)
    assert unread(x.to(device), indices.to(device)).isnan().any()
    assert torch.equal(unread(x.to(device), right.to(device)).cpu(), x.view_as(move(x, right)))
    with pytest.raises(TypeError, match=r"indices must be a vector of int32 or int64, got torch.float32 \[3\]"):
        move(x, right.float())


def test_unused_positions_are_packed_but_not_counted():
    x = torch.arange(4)[None]
    tokens, *_, used = compat.unpad_input(x, torch.tensor([[1, 1, 0, 0]]), torch.tensor([[0, 0, 1, 0]]))
    assert tokens.tolist() == [0, 1, 2] and used.tolist() == [2]


def test_stacked_qkv():
    qkv = torch.randn(2, 6, 3, 2, 8)
    assert_close(compat.flash_attn_qkvpacked_func(qkv, causal=True), exact_attention(*qkv.unbind(2), causal=True))
    with pytest.raises(ValueError, match=r"qkv must have the shape \[..., 3, heads, head_dim\], got \[2, 6, 2, 2, 8\]"):
        compat.flash_attn_qkvpacked_func(qkv[:, :, :2])


def test_a_corner_or_a_flag_out_of_place_is_refused():
    q, k, v = make_qkv("cpu")
    with pytest.raises(ValueError, match="causal must be one of False, True, got 'top_left'"):
        compat.flash_attn_func(q, k, v, causal="top_left")
    compat.flash_attn_func(q, k, v, 0.0, 1.0)  # its plan must not serve the next call
    with pytest.raises(TypeError, match="scale must be a number, got bool"):
        compat.flash_attn_func(q, k, v, 0.0, True)


def test_flash_attns_own_module_names():
    from fa_modules.compat.bert_padding import index_first_axis_residual, index_put_first_axis, pad_input, rearrange
    from fa_modules.compat.flash_attn_interface import flash_attn_varlen_func

    assert (pad_input, flash_attn_varlen_func) == (compat.pad_input, compat.flash_attn_varlen_func)
    x, indices = rearrange(torch.arange(6.0), "(rows channels) -> rows channels", rows=3), torch.tensor([2, 0])
    rows, residual = index_first_axis_residual(x, indices)
    assert index_put_first_axis(rows, indices, 3).tolist() == [[0, 1], [0, 0], [4, 5]] and torch.equal(residual, x)


def test_rows_of_several_sequences():
    from fa_modules.compat.bert_padding import unpad_input_for_concatenated_sequences as unpad

    x = torch.arange(8).view(2, 4)
    tokens, indices, cu_seqlens, longest = unpad(x, torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]]))
    assert tokens.tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, longest) == ([0, 2, 3, 7], torch.int32, 4)
    with pytest.raises(ValueError, match="fit in their row"):
        unpad(x, torch.tensor([[2, 3, 0, 0], [4, 0, 0, 0]]))


@pytest.mark.parametrize("off", [{"softcap": -1.0}, {"softcap": 0}, {"window_size": (-2, -100)}], ids=str)
def test_anything_below_zero_means_off(off):
    q, k, v = make_qkv("cpu")
    assert_close(compat.flash_attn_func(q, k, v, **off), exact_attention(q, k, v))
