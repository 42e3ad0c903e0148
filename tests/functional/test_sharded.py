"""DTensors, with real ranks over gloo on loopback. With a GPU, all ranks share it and every case runs the kernels."""

import math
import multiprocessing
import sys

import pytest
import torch

from tests.functional import sharded_cases as cases

ON_ANY_LINE = [
    cases.every_option_follows_the_cut,
    cases.any_number_of_heads,
    cases.unlike_placements,
    cases.a_sparse_mask,
]
CASES = {
    (2,): [
        cases.a_swapped_tensor_parallel_layer,
        cases.our_block_in_tensor_parallel,
        cases.batch_and_heads_need_no_communication,
        *ON_ANY_LINE,
        cases.a_rank_without_heads_joins_the_backward_of_the_log_sum_exp,
        cases.replicas_agree_under_dropout_whatever_their_seeds,
        cases.compiled,
    ],
    (3,): [
        *ON_ANY_LINE,
        cases.a_mask_that_is_sharded_too,
        cases.packed_tokens,
        cases.the_kernels_drop_what_one_process_drops,
    ],
    (2, 2): [cases.two_dimensions_of_ranks, cases.the_kernels_drop_what_one_process_drops],
}


@pytest.mark.parametrize("mesh_shape", CASES, ids=str)
def test_ranks_give_what_one_process_gives(mesh_shape, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    multiprocessing.set_forkserver_preload([cases.__name__, "torch._dynamo"])  # imported once for all ranks
    arguments = (mesh_shape, CASES[mesh_shape], tmp_path)
    torch.multiprocessing.start_processes(cases.run_rank, arguments, math.prod(mesh_shape), start_method=method)
