"""The sizes that the kernels can index. Past them a call is refused before anything is allocated."""

from fa_modules.core.problem import MAX_LENGTH, Inputs

MAX_CHANNELS = 2**23 - 1
MAX_TILES = 2**31 - 1
TILE_ROWS = 16
MAX_SCORES = 2**34  # 64 GiB in fp32, and the plain reference holds several such tensors


def check_limits(inputs: Inputs) -> None:
    """Raise if the call is too large. Every backend has the same limits, so that a model behaves alike on each."""
    q, k, v = inputs.q, inputs.k, inputs.v
    heads = q.shape[-2]
    rows = heads
    for size in q.shape[:-3]:
        rows = rows * size
    for name, x in (("q", q), ("k", k), ("v", v)):
        length, head_dim = x.shape[-3], x.shape[-1]
        _check(name, "length", length, MAX_LENGTH)
        _check(name, "heads × head_dim", heads * head_dim, MAX_CHANNELS)
        _check(name, "samples × heads × ceil(length / 16)", rows * ((length + TILE_ROWS - 1) // TILE_ROWS), MAX_TILES)


def check_score_count(count: int, advice: str) -> None:
    """For code that holds every score at once."""
    if count > MAX_SCORES:
        raise ValueError(f"the score matrix must have at most {MAX_SCORES:,} entries, got {count:,}: {advice}")


def _check(name: str, quantity: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{name} is too large: {quantity} must be at most {limit:,}, got {size:,}")
