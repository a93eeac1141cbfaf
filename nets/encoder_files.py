"""What a published ViT's files say: its architecture, its normalisation, and its tensors under our names.

Two layouts are read: transformers' (ViT, DINOv2, DINOv2 with registers) and timm's. Sizes come from the tensors'
shapes, because several models' config.json leaves them to the model card. The config gives what no shape can show.
"""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .backbones import IMAGENET, MINUS_ONE_TO_ONE, Normalisation
from .vit import RENAMES, ViTConfig, renamed
from .weights import NotInModel, WeightsError, fetch, fetch_optional, read_json, read_weights

Settings = Mapping[str, Any]  # a JSON object
Pooling = Literal["class", "class+mean"]  # the class token, alone or followed by the mean of the patches' tokens
FOR_SLIDES = ("patch_size", "crop", "fp32")


@dataclass(frozen=True)
class EncoderConfig:
    """All that is needed, beside the weights, to rebuild a published encoder."""

    vit: ViTConfig  # its `size` is the one that the published positions are for: 518 for DINOv2
    size: int  # the side of the images that the authors feed it: 224 for DINOv2
    mean: tuple[float, ...]  # of red, green and blue, on a scale of 0 to 1
    deviation: tuple[float, ...]
    pooling: Pooling = "class"
    antialias: bool = False  # whether the model's own library does so when it resizes the positions

    # For slides; see `as_used_on_slides`.
    patch_size: int | None = None  # the side at which a slide is cut, if that is not `size`
    crop: bool = False  # it is fed the centre of such a patch, and not all of it resized
    fp32: bool = False  # it does not run in half precision unless the user asks for that

    def __post_init__(self) -> None:
        if self.pooling not in ("class", "class+mean"):
            raise ValueError(f"unknown pooling {self.pooling!r}; use 'class' or 'class+mean'")

    @property
    def width(self) -> int:
        """The length of an image's vector."""
        return 2 * self.vit.width if self.pooling == "class+mean" else self.vit.width

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for a checkpoint or for JSON. Those for slides are there only if they are set."""
        return {name: value for name, value in asdict(self).items() if value or name not in FOR_SLIDES}

    @classmethod
    def from_dict(cls, values: Settings) -> "EncoderConfig":
        """The inverse of `to_dict`."""
        fields = dict(values)
        fields.update(vit=ViTConfig(**values["vit"]), mean=tuple(values["mean"]), deviation=tuple(values["deviation"]))
        return cls(**fields)


class Unsupported(ValueError):
    """The model has a part or an option that our ViT lacks. The message names it."""


def read_encoder_config(source: str | Path) -> EncoderConfig:
    """From a Hugging Face name, a model's folder, or a weights file with config.json beside it."""
    try:
        settings = read_json(fetch(source, "config.json"))
    except NotInModel:
        raise NotInModel(
            f"{source} has no config.json, and weights alone do not show a model's heads or normalisation; "
            "give a folder that holds the weights and a config.json in timm's or transformers' layout"
        ) from None

    try:
        if "architecture" in settings:
            return as_used_on_slides(timm_config(source, settings), settings["architecture"])
        return as_used_on_slides(transformers_config(source, settings), settings["model_type"])
    except Unsupported as error:
        raise WeightsError(f"{source}: {error} is not supported; give a ViT like those in docs/encoders.md") from None
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise WeightsError(
            f"{source}: a setting or a tensor is missing or malformed ({error!r}); give the model's files as published"
        ) from None


def as_used_on_slides(config: EncoderConfig, architecture: str) -> EncoderConfig:
    """With what TRIDENT does for a pathology model, of which the model's own files say nothing.

    Each is known by how it differs from the stock architecture that it names, so a copy under any name is fed alike.
    """
    vit = config.vit
    is_uni = architecture == "vit_large_patch16_224" and vit.layer_scale
    is_uni2 = architecture == "vit_giant_patch14_224" and vit.registers == 8
    is_gigapath = architecture == "vit_giant_patch14_dinov2" and vit.patch == 16
    is_phikon = architecture == "vit" and config.mean == IMAGENET.mean
    is_phikon2 = architecture == "dinov2" and vit.patch == 16
    if (is_uni or is_uni2 or is_gigapath) and config.size == USUAL_SIZE:
        return replace(config, patch_size=256, crop=is_gigapath)
    return replace(config, fp32=is_phikon or is_phikon2)


def require(settings: Settings, name: str, *allowed: object) -> None:
    """Refuse a setting that is given and has none of the allowed values."""
    if name in settings and settings[name] not in allowed:
        raise Unsupported(f"{name}={settings[name]!r}")


def side_of(size: Any) -> int:
    """The side of a square, in any of the ways in which configs write one."""
    if isinstance(size, int):
        return size
    sides = list(size.values()) if isinstance(size, dict) else size
    if len(set(sides)) != 1:
        raise Unsupported(f"an input of size {size}, which is not square,")
    return sides[0]


def per_channel(values: Any) -> tuple[float, ...]:
    """A mean or a deviation, which may be written as one number for all three channels."""
    if isinstance(values, int | float):
        values = [values] * 3
    if len(values) != 3:
        raise Unsupported(f"normalising {len(values)} channels")
    return tuple(float(value) for value in values)


# The tensors, in either layout.

# Their names to ours, applied in order. Checkpoints store a hash that covers our names, so ours must not change.
TRUNK_RENAMES = (
    # transformers
    (r"^dinov2(_with_registers)?\.", ""),
    *RENAMES,
    (r"^register_tokens$", "registers"),
    (r"layer_scale([12])\.lambda1$", r"scale\1"),
    (r"mlp\.weights_in\.", "fc1."),
    (r"mlp\.(weights_out|down_proj)\.", "fc2."),
    (r"mlp\.gate_proj\.", "fc1_gates."),
    (r"mlp\.up_proj\.", "fc1_values."),
    # timm
    (r"^patch_embed\.proj\.", "embed."),
    (r"^pos_embed$", "positions"),
    (r"^reg_token$", "registers"),
    (r"\.ls([12])\.gamma$", r".scale\1"),
    (r"\.attn\.(qkv|proj)\.", r".\1."),
    (r"mlp\.fc1_g\.", "fc1_gates."),
    (r"mlp\.fc1_x\.", "fc1_values."),
)

# The only tensors that are left out: heads on top of the class token, and the token that masks patches in training.
NOT_TRUNK = re.compile(r"(head|classifier|pooler\.dense)\.(weight|bias)|mask_token")


def read_trunk(source: str | Path) -> dict[str, Tensor]:
    """The tensors of `source` as our ViT names and arranges them. One that we do not know stays in, to be refused."""
    tensors = renamed(read_weights(source), TRUNK_RENAMES)
    trunk = {name: tensor for name, tensor in tensors.items() if not NOT_TRUNK.fullmatch(name)}

    for name in list(trunk):
        # timm packs the query, key and value into one layer.
        if ".qkv." in name:
            parts = trunk.pop(name).tensor_split(3)
            for layer, part in zip(("query", "key", "value"), parts, strict=True):
                trunk[name.replace("qkv", layer)] = part

        # Some checkpoints keep SwiGLU's gates and values in two layers.
        values_name = name.replace("fc1_gates", "fc1_values")
        if ".fc1_gates." in name and values_name in trunk:
            trunk[name.replace("fc1_gates", "fc1")] = torch.cat([trunk.pop(name), trunk.pop(values_name)])
    return trunk


def count_registers(trunk: Mapping[str, Tensor]) -> int:
    return trunk["registers"].shape[1] if "registers" in trunk else 0


def is_swiglu(trunk: Mapping[str, Tensor]) -> bool:
    """A gated MLP's first layer has twice as many outputs as its second has inputs."""
    return trunk["blocks.0.fc1.weight"].shape[0] == 2 * trunk["blocks.0.fc2.weight"].shape[1]


def measure_vit(trunk: Mapping[str, Tensor], heads: int, eps: float, prefix_positions: int) -> ViTConfig:
    """The architecture that the tensors' shapes show. The other arguments are what they cannot show."""
    width = trunk["embed.weight"].shape[0]
    if heads < 1 or width % heads != 0:
        raise Unsupported(f"a width of {width} with {heads} heads")

    patch = trunk["embed.weight"].shape[-1]
    grid = math.isqrt(trunk["positions"].shape[1] - prefix_positions)
    blocks = {name.split(".")[1] for name in trunk if name.startswith("blocks.")}
    return ViTConfig(
        size=grid * patch,
        patch=patch,
        width=width,
        depth=len(blocks),
        heads=heads,
        drop_path=0.0,
        eps=eps,
        mlp_width=trunk["blocks.0.fc2.weight"].shape[1],
        swiglu=is_swiglu(trunk),
        layer_scale="blocks.0.scale1" in trunk,
        registers=count_registers(trunk),
        prefix_positions=prefix_positions,
    )


# transformers' layout.


class Family(NamedTuple):
    """What transformers does for one `model_type`, and the values that stand where the model's files give none."""

    eps: float
    normalisation: Normalisation = IMAGENET
    antialias: bool = False


FAMILIES = {
    "vit": Family(1e-12, MINUS_ONE_TO_ONE),
    "dinov2": Family(1e-6),
    "dinov2_with_registers": Family(1e-6, antialias=True),
}
DEFAULT_HEADS = 12
USUAL_SIZE = 224


def transformers_config(source: str | Path, settings: Settings) -> EncoderConfig:
    # Refuse what we can before gigabytes are downloaded.
    require(settings, "model_type", *FAMILIES)
    require(settings, "num_channels", 3)
    require(settings, "qkv_bias", True)
    if "auto_map" in settings:
        raise Unsupported("a model that brings its own code (auto_map)")
    if not settings.get("use_swiglu_ffn"):
        require(settings, "hidden_act", "gelu")
    family = FAMILIES[settings["model_type"]]

    vit = measure_vit(
        read_trunk(source),
        heads=settings.get("num_attention_heads", DEFAULT_HEADS),
        eps=settings.get("layer_norm_eps", family.eps),
        prefix_positions=1,
    )
    check_same_model(source, settings, {"hidden_size": vit.width, "num_hidden_layers": vit.depth})

    # The preprocessor gives the size that reaches the model, and the normalisation.
    mean, deviation = family.normalisation
    path = fetch_optional(source, "preprocessor_config.json")
    preprocessor = read_json(path) if path else {}
    if path is None:
        warnings.warn(
            f"{source} has no preprocessor_config.json, so its mean is taken to be {mean} and its deviation "
            f"{deviation}; if they are not, put that file beside the weights",
            stacklevel=1,
        )

    # We always scale the pixels to between 0 and 1, and then normalise them.
    require(preprocessor, "do_rescale", True)
    require(preprocessor, "rescale_factor", 1 / 255)
    if not preprocessor.get("do_normalize", True):
        preprocessor.update(image_mean=0.0, image_std=1.0)

    size = preprocessor.get("size", min(vit.size, USUAL_SIZE))
    if preprocessor.get("do_center_crop", True):
        size = preprocessor.get("crop_size") or size
    return EncoderConfig(
        vit=vit,
        size=side_of(size),
        mean=per_channel(preprocessor.get("image_mean", mean)),
        deviation=per_channel(preprocessor.get("image_std", deviation)),
        antialias=family.antialias,
    )


def check_same_model(source: str | Path, settings: Settings, measured: Mapping[str, int]) -> None:
    """A config.json that lies beside another model's weights would give them the wrong number of heads."""
    for name, value in measured.items():
        if settings.get(name, value) != value:
            raise WeightsError(
                f"{source}: config.json has {name}={settings[name]}, but the weights have {value}; "
                "give the config.json that was published with them"
            )


# timm's layout.

# The architectures that are timm's plain VisionTransformer. Other suffixes (clip, gap, siglip) change its parts.
TIMM_ARCHITECTURE = re.compile(r"vit_(?P<scale>[a-z]+)_patch\d+_(224|384|dinov2|reg4_dinov2)")
TIMM_EPS = 1e-6

# The number of heads, by the architecture's scale and the tensors' width, where the config does not give it.
TIMM_HEADS = {
    ("tiny", 192): 3,
    ("small", 384): 6,
    ("base", 768): 12,
    ("large", 1024): 16,
    ("huge", 1280): 16,
    ("giant", 1408): 16,
    # DINOv2's giant, and UNI2-h, which names the architecture above and gives its own sizes only in its README.
    ("giant", 1536): 24,
    ("gigantic", 1664): 16,
}

# The `model_args` that need no check. Any other is refused unless it has its value in TIMM_FIXED_ARGUMENTS.
TIMM_FREE_ARGUMENTS = (
    # The tensors show these,
    *("img_size", "patch_size", "embed_dim", "depth", "mlp_ratio", "init_values", "reg_tokens", "no_embed_class"),
    # these are read by name,
    *("num_heads", "global_pool", "act_layer"),
    # and these do not change an image's vector.
    *("num_classes", "dynamic_img_size", "dynamic_img_pad", "drop_rate", "drop_path_rate", "weight_init"),
)
TIMM_FIXED_ARGUMENTS = {"in_chans": 3, "class_token": True, "qkv_bias": True, "qk_norm": False, "pre_norm": False}

# By `global_pool`. Virchow's is empty: the model returns every token, and its authors pool them in this way.
TIMM_POOLING: dict[str, Pooling] = {"token": "class", "": "class+mean"}


def timm_config(source: str | Path, settings: Settings) -> EncoderConfig:
    # Refuse what we can before gigabytes are downloaded.
    architecture = TIMM_ARCHITECTURE.fullmatch(settings["architecture"])
    if not architecture:
        raise Unsupported(f"architecture={settings['architecture']!r}")
    arguments = {"global_pool": settings.get("global_pool", "token"), **settings.get("model_args", {})}
    require(arguments, "global_pool", *TIMM_POOLING)
    for name, value in arguments.items():
        if name in TIMM_FIXED_ARGUMENTS:
            require(arguments, name, TIMM_FIXED_ARGUMENTS[name])
        elif name not in TIMM_FREE_ARGUMENTS:
            raise Unsupported(f"{name}={value!r}")

    # Older files have the input's settings at the top level.
    inputs = settings.get("pretrained_cfg", settings)
    size = side_of(inputs["input_size"][1:])

    trunk = read_trunk(source)
    require(arguments, "act_layer", "silu" if is_swiglu(trunk) else "gelu")
    width = trunk["embed.weight"].shape[0]
    heads = arguments.get("num_heads") or TIMM_HEADS.get((architecture["scale"], width))
    if heads is None:
        raise Unsupported(f"{architecture[0]} at a width of {width}, with no num_heads in its model_args,")

    # timm gives a position to all of the tokens before the patches, or (`no_embed_class`) to none.
    side = side_of(arguments.get("img_size", size))
    count = trunk["positions"].shape[1]
    patch = trunk["embed.weight"].shape[-1]
    prefix_positions = count - (side // patch) ** 2
    if prefix_positions not in (0, 1 + count_registers(trunk)):
        raise Unsupported(f"a table of {count} positions for {side} pixels in patches of {patch}")

    vit = measure_vit(trunk, heads, TIMM_EPS, prefix_positions)
    check_same_model(source, arguments, {"embed_dim": vit.width, "depth": vit.depth})
    return EncoderConfig(
        vit=vit,
        size=size,
        mean=per_channel(inputs["mean"]),
        deviation=per_channel(inputs["std"]),
        pooling=TIMM_POOLING[arguments["global_pool"]],
        antialias=True,
    )
