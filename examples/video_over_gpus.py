"""Trains a small video transformer to predict the next frame, with each clip's tokens split over the processes.

    torchrun --nproc-per-node 2 examples/video_over_gpus.py

Any number of processes gives the same losses. Without enough GPUs it runs on the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fa_modules as fa

BATCH, FRAMES, SIDE, PATCH, WIDTH, HEADS, STEPS = 8, 5, 8, 2, 48, 6, 30
TOKENS_PER_FRAME = (SIDE // PATCH) ** 2
TOKENS = FRAMES * TOKENS_PER_FRAME


class Layer(nn.Module):
    """All but the attention works token by token, so it runs on this process's tokens as ordinary tensors."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.to_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def whole_sequence(self, part: Tensor) -> DTensor:
        whole = torch.empty(BATCH, TOKENS, *part.shape[2:], device="meta")  # the parts may be uneven
        return DTensor.from_local(part.contiguous(), self.mesh, [Shard(1)], shape=whole.shape, stride=whole.stride())

    def forward(self, x: Tensor, mask: fa.SparseMask) -> Tensor:
        q, k, v = map(self.whole_sequence, self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2))
        x = x + self.to_out(fa.attention(q, k, v, mask=mask).to_local().flatten(-2))
        return x + self.mlp(x)


class VideoTransformer(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.embed, self.positions = nn.Linear(PATCH**2, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.layers = nn.ModuleList(Layer(mesh) for _ in range(2))
        self.predict = nn.Linear(WIDTH, PATCH**2)

    def forward(self, patches: Tensor, positions: Tensor, mask: fa.SparseMask) -> Tensor:
        x = self.embed(patches) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, mask)
        return self.predict(x)


def frame_causal(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """A token sees its own frame and all earlier ones."""
    return key // TOKENS_PER_FRAME <= query // TOKENS_PER_FRAME


def noisy_clips() -> Tensor:
    """`[batch, tokens, pixels]`: a still pattern under noise, which a token guesses better the more it sees.

    From its own patch alone, a token can't get the loss below 1.5. The noise itself leaves 1.
    """
    return torch.randn(BATCH, 1, PATCH**2) + torch.randn(BATCH, TOKENS + TOKENS_PER_FRAME, PATCH**2)


def start_processes() -> DeviceMesh:
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if on_gpus else "gloo", **alone)
    return init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))


def train(mesh: DeviceMesh) -> None:
    torch.manual_seed(0)  # every process draws the same clips, and takes its own tokens of them
    device = mesh.device_type
    model = nn.parallel.DistributedDataParallel(VideoTransformer(mesh).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    mask = fa.SparseMask.from_function(frame_causal, 1, 1, TOKENS, TOKENS, device=device)  # of the whole sequence
    mine = torch.arange(TOKENS, device=device).chunk(mesh.size())[mesh.get_local_rank()]

    for step in range(1, STEPS + 1):
        clips = noisy_clips().to(device)
        errors = model(clips[:, mine], mine, mask) - clips[:, mine + TOKENS_PER_FRAME]
        loss = errors.square().sum() / (BATCH * TOKENS * PATCH**2)
        optimizer.zero_grad()
        (loss * mesh.size()).backward()  # DDP averages the gradients, and the parts of one loss add up
        optimizer.step()
        if step % 10 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total.item():.4f}")


if __name__ == "__main__":
    try:
        train(start_processes())
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
