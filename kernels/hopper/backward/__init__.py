"""The backward kernels in which a program owns a tile of keys, and walks over the queries 64 at a time.

`query_stream` is their loading warp. `key_grad` runs on two warpgroups, each with 64 keys and at its own pace, so that
one's exponentials overlap the other's matmuls.

In the one-pass kernel they hand dS to a third warpgroup, which adds it to dq (`dq_sums`). A head of over 80 channels
leaves no registers for a third, so there each of the two makes a share of dq. The third also turns dS into dbias
(`bias_output`), and three spare warps look after dq's accumulator (`upkeep`).

The other kernel leaves dq to `hopper/query_grad.py`. That takes 7 matmuls for 5, but is deterministic, and has room
for heads of up to 256 channels (`wide_head`).
"""
