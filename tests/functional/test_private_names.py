"""A PyTorch that has dropped private names which we use still gives right results, and `doctor` names them."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import operator, sys, warnings
import torch
import torch.nn.functional as F

hidden = []
for path in sys.argv[1:]:
    owner, _, name = f"torch.{path}".rpartition(".")
    owner = operator.attrgetter(owner)(sys.modules[__name__])
    hidden.append((owner, name, getattr(owner, name)))
    if name in vars(owner):
        delattr(owner, name)
    else:  # a tensor's method, which belongs to a base class that can't be changed
        setattr(owner, name, type("Absent", (), {"__get__": lambda *_: object().absent})())
import fa_modules
for owner, name, value in hidden:
    setattr(owner, name, value)  # PyTorch itself still needs it

from fa_modules import doctor
from fa_modules.backends.fallback.operators import chunked_operator
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.schema import flatten
from tests.conftest import HAS_GPU

warnings.simplefilter("ignore", fa_modules.FallbackWarning)
q = torch.randn(1, 5, 1, 16, requires_grad=True)
keep = torch.tensor([[1.0, 1, 1, 0, 0]])

def with_gradient(function, x=q):
    out = function(x)
    return out.cpu(), torch.autograd.grad(out.square().sum(), q)[0]

exact = with_gradient(lambda x: fa_modules.attention(x, x, x, key_mask=keep, backend="reference"))
on_kernels = lambda x: fa_modules.attention(x, x, x, key_mask=keep.to(x.device), backend="flash", precision="fp32")
by_operator = lambda x: chunked_operator(*flatten(Inputs(x, x, x, key_mask=keep), Options(0.25, "fp32", x.dtype)))[0]
torch.testing.assert_close(with_gradient(lambda x: fa_modules.attention(x, x, x, key_mask=keep)), exact)
torch.testing.assert_close(with_gradient(on_kernels, q.cuda() if HAS_GPU else q), exact)
torch.testing.assert_close(with_gradient(by_operator), exact)

class Layer(torch.nn.Module):
    def forward(self, x):
        x = x.transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x, keep.bool()).transpose(1, 2)

layer = torch.nn.Sequential(Layer())
assert len(fa_modules.swap_attention(layer).swapped) == 1
torch.testing.assert_close(with_gradient(layer), exact)
doctor.CHECKS = ()
doctor.main(["--device", "cpu"])
"""
# Apart, since the general path that the second group chooses would hide the paths that the first does.
GROUPS = {
    "operators": [
        "_C._len_torch_dispatch_stack",
        "_C._functorch.unwrap_if_dead",
        "_C._functorch.is_legacy_batchedtensor",
        "Tensor._is_zerotensor",
        "_C._is_tracing",
        "nn.modules.module._has_any_global_hook",
        "_C._autograd._top_saved_tensors_default_hooks",
        "_C._autograd._get_current_graph_task_keep_graph",
        "_C._dynamo.guards._empty_strided_cuda",
        "_C._SetExcludeDispatchKeyGuard",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_C._nn.scaled_dot_product_attention",
        "overrides._get_current_function_mode_stack",
        "utils._pytree.register_pytree_node",
    ],
    "transforms": ["_C._are_functorch_transforms_active", "autograd.forward_ad._current_level"],
}


@pytest.mark.parametrize("paths", GROUPS.values(), ids=GROUPS)
def test_without_private_names(paths, tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})" + SCRIPT
    )
    result = subprocess.run([sys.executable, script, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert [path for path in paths if f"This PyTorch has no torch.{path}, so " not in result.stdout] == []
