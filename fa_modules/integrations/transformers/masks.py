"""The masks that a model builds for `attn_implementation="fa_modules"`: a description where one will do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from fa_modules.core.torch_internals import times_changed
from fa_modules.integrations.layer import cached
from fa_modules.integrations.transformers.packing import Texts, texts_from_ids

_OPERATORS = ("getitem", "invert", "eq", "ne", "lt", "gt", "and", "or", "add", "mul", "rmul", "rsub")
_IN_PLACE_OPERATORS = ("setitem", "iand", "ior", "ixor", "iadd", "imul")


class BandMask:
    """A causal or sliding-window mask with padding or packed texts, as arguments of `attention`.

    A model that does more with it than hand it to its layers gets the dense mask that it stands for.
    """

    ndim = 4

    def __init__(self, arguments: dict[str, Any], recipe: dict[str, Any], texts: Texts | None = None) -> None:
        self.arguments = arguments
        self.recipe = recipe
        self.texts = texts
        self.is_unpadded = arguments.get("key_mask") is None
        self.shape = (recipe["batch_size"], 1, recipe["q_length"], recipe["kv_length"])
        self._dense: Tensor | None = None
        self._is_changed = False

    def dense(self) -> Tensor:
        if self._dense is not None:
            return self._dense
        if torch.compiler.is_compiling():  # a tensor may not outlive the checkpointed region that made it
            return _dense_mask(self.recipe)
        with torch.inference_mode(False):  # or it would not count its changes
            self._dense = _dense_mask(self.recipe)
        return self._dense

    def dense_for(self, method: str) -> Tensor:
        """The tensor on which to call a method. One that works in place needs a tensor that is kept."""
        if method.strip("_") in _IN_PLACE_OPERATORS or (method.endswith("_") and not method.endswith("__")):
            self._dense, self._is_changed = self.dense(), True
        return self.dense()

    def as_it_stands(self) -> "BandMask | Tensor":
        """The dense mask, if someone may have changed that in place."""
        if self._dense is None:
            return self
        # Only the tensor's own count tells of a change through a view, and the compiler can't read that.
        may_differ = self._is_changed or torch.compiler.is_compiling() or times_changed(self._dense) != 0
        return self._dense if may_differ else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense_for(name), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def densify(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(densify, value))
            return value.dense() if isinstance(value, cls) else value

        return func(*densify(args), **{name: densify(value) for name, value in (kwargs or {}).items()})


def _on_dense_mask(operator: str) -> Any:
    return lambda mask, *operands: getattr(mask.dense_for(operator), operator)(*operands)


# Python looks operators up on the class, where `__getattr__` has no say.
for _name in (*_OPERATORS, *_IN_PLACE_OPERATORS):
    setattr(BandMask, f"__{_name}__", _on_dense_mask(f"__{_name}__"))


def make_mask(**recipe: Any) -> BandMask | Tensor | None:
    """The mask of one forward pass, from `sdpa_mask`'s arguments. Only a packed batch makes it wait for the GPU."""
    padding, q_len, k_len = recipe.get("attention_mask"), recipe["q_length"], recipe["kv_length"]
    q_start, k_start, reach = recipe.get("q_offset", 0), recipe.get("kv_offset", 0), recipe.get("local_size")
    if isinstance(padding, BandMask):  # made by an outer model
        return padding
    if is_written_for_eager(type(recipe.get("config"))):
        return masking_utils.eager_mask(**recipe)
    padding = masking_utils.prepare_padding_mask(padding, k_len, k_start)
    key_mask = None if padding is None else padding[:, k_start : k_start + k_len]

    # transformers allows a skip only when nothing is laid over the plain pattern, and the model needs no tensor.
    causal, bidirectional = recipe.get("allow_is_causal_skip", True), recipe.get("allow_is_bidirectional_skip", False)
    pattern, texts = recipe.get("mask_function"), None
    if not (causal or bidirectional) and (packed := _split_off_packing(pattern)):
        pattern, texts = packed
        plain = _without_window(pattern)
        causal = plain is masking_utils.causal_mask_function
        bidirectional = plain is masking_utils.bidirectional_mask_function

    if reach is None and pattern is masking_utils.bidirectional_mask_function:
        if key_mask is not None:
            return key_mask[:, None, None].expand(recipe["batch_size"], 1, q_len, k_len)
        if bidirectional:
            return None if texts is None else BandMask({}, recipe, texts)
    ends_align = not isinstance(q_start, Tensor) and q_start + q_len == k_start + k_len  # not so in a static cache
    is_chunked = reach is not None and reach == getattr(recipe.get("config"), "attention_chunk_size", None)
    if ends_align and not is_chunked:
        if causal and (reach is not None or pattern is masking_utils.causal_mask_function):
            window = None if reach is None or reach >= k_len else (reach - 1, 0)
            corner = "bottom_right" if q_len > 1 or window else False
            return BandMask({"key_mask": key_mask, "causal": corner, "window": window}, recipe, texts)
        if bidirectional and reach is not None and q_len == k_len:
            return BandMask({"key_mask": key_mask, "window": (reach, reach)}, recipe, texts)
    mask = _dense_mask(recipe)
    if padding is None and not torch.compiler.is_compiling():
        mask.is_unpadded = True  # tells it from a caller's mask, which would overrule restarting positions
    return mask


def stock_mask(mask: Any, implementation: str, dtype: torch.dtype) -> Any:
    """The mask that another attention implementation would have got in place of ours."""
    if isinstance(mask, BandMask):
        make = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)
        return None if make is None else make(**mask.recipe)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return mask
    if "flash" in implementation:  # it takes padding alone: the keys that no query sees
        return mask[:, 0].any(1) if mask.ndim == 4 else mask
    if implementation != "sdpa":
        return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)
    # Stock drops padding that hides nothing, and context parallelism accepts no mask.
    is_padding = mask.ndim == 4 and mask.stride(2) == 0
    return None if is_padding and not torch.compiler.is_compiling() and mask.all() else mask


def _split_off_packing(function: Any) -> tuple[Callable[..., Any], Texts] | None:
    """transformers says that a batch is packed only by wrapping the mask function: take that wrapper apart."""
    if torch.compiler.is_compiling():  # it can't look into the closures, so its mask is dense
        return None
    parts = _intersected_by(function)
    ids = _argument_of(parts[1], "packed_sequence_mask_function", "packed_sequence_mask") if len(parts) == 2 else None
    if ids is None:
        return None
    # Counting from the start of each text changes neither a causal mask nor a window.
    remapped = _argument_of(parts[0], "remap_positions_for_packed_sequence", "mask_function")
    return parts[0] if remapped is None else remapped, texts_from_ids(ids)


def _without_window(function: Any) -> Any:
    parts = _intersected_by(function)
    overlays = ("sliding_window_overlay", "sliding_window_bidirectional_overlay")
    if len(parts) == 2 and any(_argument_of(parts[0], overlay, "sliding_window") for overlay in overlays):
        return parts[1]
    return function


def _intersected_by(function: Any) -> tuple[Any, ...]:
    return _argument_of(function, "and_masks", "mask_functions") or ()


def _argument_of(function: Any, factory: str, name: str) -> Any:
    """What `factory` was given as `name`, if it made this function; else None."""
    if not getattr(function, "__qualname__", "").startswith(f"{factory}.<locals>."):
        return None
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)].cell_contents if name in names else None


@torch.compiler.assume_constant_result
def is_written_for_eager(config_class: type) -> bool:
    """Models written for eager attention alone do arithmetic on their masks, which a bool one would silently spoil."""
    models = _models_of(config_class, PreTrainedModel)
    return bool(models) and not any(model._supports_sdpa or model._supports_flash_attn for model in models)


@cached
def _models_of(config_class: type, base: type[PreTrainedModel]) -> tuple[type[PreTrainedModel], ...]:
    below = tuple(model for child in base.__subclasses__() for model in _models_of(config_class, child))
    return (base, *below) if base.config_class is config_class else below


def _dense_mask(recipe: dict[str, Any]) -> Any:
    return masking_utils.sdpa_mask(**{**recipe, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
