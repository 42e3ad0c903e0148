"""What follows from the fields of `Inputs`, `Request` and `Options`."""

import collections

import torch

from fa_modules import attention, explain
from fa_modules.backends import dispatch
from fa_modules.backends.fallback import fused
from fa_modules.backends.flash import operators
from fa_modules.core import problem, schema
from fa_modules.core.problem import Inputs, Options, Request, features
from tests.functional.helpers import make_qkv

RELEASED_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? key_mask, Tensor? query_mask, "
    "Tensor? alibi_slopes, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seed, "
    "float scale, str arithmetic, ScalarType out_dtype, SymInt window_left, SymInt window_right, bool bottom_right, "
    "float softcap, float dropout_p, bool return_lse, bool deterministic, bool portable"
)


def with_novelty(record, default):
    """The record as it would be with one more field."""
    defaults = [*record._field_defaults.values(), default]
    grown = collections.namedtuple(record.__name__, [*record._fields, "novelty"], defaults=defaults)
    grown.__annotations__ = record.__annotations__ | {"novelty": type(default)}
    return grown


def test_features_name_what_a_call_uses():
    q = torch.ones(1, 2, 1, 8)
    assert features(Inputs(q, q, q), Options(1.0, "fp32", q.dtype)) == ()
    assert features(Inputs(q, q, q, bias=q), Options(1.0, "fp32", q.dtype, window_right=0)) == ("bias", "window_right")


def test_a_backend_leaves_an_option_that_it_does_not_list(monkeypatch, device):
    monkeypatch.setattr(problem, "Options", with_novelty(Options, 0))
    monkeypatch.setattr(problem, "OPTION_DEFAULTS", tuple(problem.Options._field_defaults.items()))
    request, inputs = with_novelty(Request, 0), Inputs(*make_qkv(device))
    assert fused.supports(inputs, dispatch.make_plan(inputs, request()).options)
    options = dispatch.make_plan(inputs, request(novelty=1)).options
    assert options.novelty == 1 and not fused.supports(inputs, options)
    refusal = operators.api().unsupported(device, 16, 16, "fp32", features(inputs, options))
    assert refusal == "the kernels don't implement novelty"


def test_the_operators_begin_with_the_arguments_that_exported_programs_hold():
    for name in ("flash_forward", "flash_backward", "flash_tangent", "chunked_forward", "chunked_backward"):
        declared = str(getattr(torch.ops.fa_modules, name).default._schema)
        assert declared.startswith(f"fa_modules::{name}({RELEASED_ARGUMENTS}")


def test_a_compiled_graph_differs_from_the_first_releases_which_may_be_on_disk(device):
    graphs = []
    compiled = torch.compile(attention, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    compiled(*make_qkv(device), backend="flash")
    operator = torch.ops.fa_modules.flash_forward.default
    (call,) = (node for node in graphs[0].graph.nodes if node.target is operator)
    place, revision = next(pair for pair in enumerate(operator._schema.arguments) if pair[1].name == "revision")
    assert call.args[place] != revision.default_value


def test_a_later_option_comes_last_and_may_be_left_out(monkeypatch):
    grown = with_novelty(Options, 0)
    monkeypatch.setattr(schema, "Options", grown)

    def add(inputs, options, extra):
        return [inputs.q + options.novelty + extra]

    operator = schema.define("test_of_a_later_option", "int extra", add, add)
    inputs, options = Inputs(*[torch.zeros(())] * 3), grown(1.0, "fp32", torch.float32, novelty=2)
    arguments = schema.flatten(inputs, options, 10)
    assert operator(*arguments)[0] == 12
    assert operator(*arguments[:-1])[0] == 10


def test_explain_gives_the_refusals_of_faster_kernels(device):
    how = explain(*make_qkv(device), backend="portable")
    assert how.refusals[0].startswith("hopper forward: ")
