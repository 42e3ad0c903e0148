"""Warp specialisation: a program is some computing warpgroups, and one warp that loads for them."""

from .dialect import gl, gluon


# `warp_specialize` takes no function that arrives as an argument, so these two pass the call on.
@gluon.jit
def _compute(COMPUTE: gl.constexpr, shared: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    COMPUTE(shared, GROUP, V, T)


@gluon.jit
def _load(LOAD: gl.constexpr, shared: gl.tuple, own: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> None:
    LOAD(shared, own, V, T)


@gluon.jit
def run_roles(
    COMPUTE: gl.constexpr, LOAD: gl.constexpr, shared: gl.tuple, own: gl.tuple, V: gl.constexpr, T: gl.constexpr
) -> None:
    """Run `COMPUTE(shared, GROUP, V, T)` on each of `T.groups` warpgroups, and `LOAD(shared, own, V, T)` on a warp."""
    if T.groups == 1:
        gl.warp_specialize(
            [(_compute, (COMPUTE, shared, gl.constexpr(0), V, T)), (_load, (LOAD, shared, own, V, T))],
            [1],
            [T.loader_registers],
        )
    elif T.groups == 2:
        gl.warp_specialize(
            [
                (_compute, (COMPUTE, shared, gl.constexpr(0), V, T)),
                (_compute, (COMPUTE, shared, gl.constexpr(1), V, T)),
                (_load, (LOAD, shared, own, V, T)),
            ],
            [4, 1],
            [T.registers, T.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (COMPUTE, shared, gl.constexpr(0), V, T)),
                (_compute, (COMPUTE, shared, gl.constexpr(1), V, T)),
                (_compute, (COMPUTE, shared, gl.constexpr(2), V, T)),
                (_load, (LOAD, shared, own, V, T)),
            ],
            [4, 4, 1],
            [T.registers, T.registers, T.loader_registers],
        )
