"""The user's own network, as a diffusion model."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fa_modules.training.data.samples import Samples
from fa_modules.training.diffusion.model import DiffusionModel
from fa_modules.training.diffusion.text import load_text_encoder
from fa_modules.training.errors import InputError, blaming, require

DEFAULT_LR = 2e-4
TOKENS_ARGUMENT, MASK_ARGUMENT = "encoder_hidden_states", "encoder_attention_mask"  # diffusers' names

log = logging.getLogger(__name__)


@dataclass
class OwnModel(DiffusionModel):
    """Calls `network(noisy, timesteps)`, with the condition and a text's mask under the names that it has for them."""

    data: Samples = field(kw_only=True)
    condition_argument: str | None = None
    mask_argument: str | None = None

    @property
    def is_conditional(self) -> bool:
        return self.condition_argument is not None

    def conditioning(self, conditions: list[str] | Tensor, device: torch.device) -> dict[str, Tensor | None]:
        if self.condition_argument is None:
            return {}
        if isinstance(conditions, Tensor):
            return {self.condition_argument: conditions}
        if self.text_encoder is None:
            numbers = torch.tensor([int(prompt) for prompt in conditions])
            values = numbers if self.data.tensors is None else self.data.tensors[numbers]
            return {self.condition_argument: values.to(device, non_blocking=True)}
        tokens, mask = self.text_encoder(conditions, device)
        if self.mask_argument is not None:
            return {self.condition_argument: tokens, self.mask_argument: mask}
        # Without a mask the network sees the padding, so that must not depend on the batch's other captions.
        tokens = tokens if mask is None else tokens * mask[..., None]
        return {self.condition_argument: pad(tokens, (0, 0, 0, self.text_encoder.max_length - tokens.shape[1]))}

    def check_prompts(self, prompts: list[str]) -> None:
        super().check_prompts(prompts)
        if self.text_encoder is None and self.data.tensors is None:
            require(all(map(str.isdecimal, prompts)), "task.prompts", "labels, which are whole numbers", prompts)
        elif self.text_encoder is None:
            expected = f"numbers of the data's stored conditions, from 0 to {self.data.prompts[-1]}"
            require(set(prompts) <= set(self.data.prompts), "task.prompts", expected, prompts)

    def predict(self, network: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: dict[str, Any]) -> Tensor:
        def describe_call() -> str:
            named = [f"{name}={_describe(value)}" for name, value in conditioning.items()]
            return f"model: {type(network).__name__}({', '.join([_describe(noisy), _describe(timesteps), *named])})"

        with blaming(describe_call):
            output = network(noisy, timesteps, **conditioning)
            if isinstance(output, Mapping):
                output = output.get("sample", output)
            elif isinstance(output, tuple | list) and output:
                output = output[0]
            if not isinstance(output, Tensor) or output.shape != noisy.shape:  # the loss would broadcast it
                raise InputError(f"expected it to return the sample's shape, got {_describe(output)}")
        return output


def own_model(network: nn.Module, data: Samples, text_encoder: str | None, condition_argument: str | None) -> OwnModel:
    signature = inspect.signature(network.forward)
    name = f"{type(network).__name__}.forward({', '.join(signature.parameters)})"
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    extras = {key: value for key, value in list(signature.parameters.items())[2:] if value.kind not in variadic}
    encoder = load_text_encoder(text_encoder)

    if condition_argument is None and encoder is not None:
        condition_argument = TOKENS_ARGUMENT if TOKENS_ARGUMENT in extras else next(iter(extras), None)
        require(condition_argument is not None, "model.text_encoder", f"null, since {name} takes no text", text_encoder)
    elif condition_argument is None:  # an optional argument may be for anything, such as self-conditioning
        condition_argument = next((key for key, value in extras.items() if value.default is value.empty), None)
    masks = [MASK_ARGUMENT] if MASK_ARGUMENT in extras else [key for key in extras if "mask" in key]
    mask_argument = masks[0] if encoder is not None and masks else None

    try:
        signature.bind("noisy", "timesteps", **dict.fromkeys(filter(None, [condition_argument, mask_argument])))
    except TypeError as error:
        raise InputError(
            f"model: {name} must take a noisy sample, timesteps and at most one condition: {error}"
        ) from None
    if condition_argument is None:
        if data.condition and extras:
            log.warning(
                f"The data's {data.condition} are not used. To pass them to {name}, set model.condition_argument."
            )
    elif encoder is None and data.condition is None:
        raise InputError(f"model: {name} needs {condition_argument}, and the data's examples have no condition")
    elif encoder is None and data.condition == "captions":
        raise InputError(
            f"model: {name} needs {condition_argument}, and the data has captions. "
            "Add text_encoder: letters, or a pretrained encoder, to the model's config to turn them into tokens"
        )
    return OwnModel(
        network,
        data.sample_shape,
        DEFAULT_LR,
        encoder,
        data=data,
        condition_argument=condition_argument,
        mask_argument=mask_argument,
    )


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__
