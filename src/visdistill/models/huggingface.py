"""transformers models: `hf:ID_OR_FOLDER`. Code on the hub is never run."""

import inspect
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from visdistill.errors import UserError
from visdistill.models.bands import spread_first_convolution, with_normalisation
from visdistill.models.hf_pixels import Pixels, measure, take_rgb
from visdistill.models.hub import offline
from visdistill.models.model import Model
from visdistill.models.outputs import replace_class_layers
from visdistill.models.request import Request, downloading
from visdistill.models.resizing import nearest_multiple


class Source:
    """A model's configuration and pixel statistics: from `options` if it was saved, else from its home."""

    def __init__(self, spec: str, options: dict[str, Any]) -> None:
        try:
            import transformers
        except ImportError as error:
            raise UserError(f"{spec} needs transformers: pip install 'visdistill[hf]'") from error
        self.library, self.spec, self.home = transformers, spec, spec.removeprefix("hf:")
        self.pixels = Pixels()
        if "hf_config" in options:
            settings = options["hf_config"]
        else:
            with self._fetching():
                found = transformers.AutoConfig.from_pretrained(self.home, trust_remote_code=False)
                self.pixels = self._pixels(found.model_type)
            settings = json.loads(found.to_json_string(use_diff=False))
        self.options = {"hf_config": _without_code(settings)}
        with offline():
            self.config = transformers.AutoConfig.for_model(**_without_code(settings))
        self.mean, self.std = self.pixels.mean, self.pixels.std

    def _pixels(self, model_type: str) -> Pixels:
        """ImageNet's statistics for a model that has no processor."""
        if model_type != "timm_wrapper" and not self.library.utils.cached_file(
            self.home, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False
        ):
            return Pixels()
        return measure(
            self.library.AutoImageProcessor.from_pretrained(self.home, trust_remote_code=False), self.spec
        )

    def supports(self, auto_class: str) -> bool:
        return type(self.config) in getattr(self.library, auto_class)._model_mapping

    def build(self, auto_class: str, pretrained: bool) -> tuple[Any, bool]:
        """The network, and whether the pretrained weights held its head too."""
        if not self.supports(auto_class):
            raise UserError(
                f"{self.spec} is a {self.config.model_type!r} model, for which transformers has no "
                f"{auto_class}. Choose another model."
            )
        loader = getattr(self.library, auto_class)
        common = {"trust_remote_code": False, "dtype": torch.float32}
        if not pretrained:
            return loader.from_config(self.config, **common), False
        with self._fetching():
            net, found = loader.from_pretrained(
                self.home, config=self.config, output_loading_info=True, **common
            )
        missing = set(found["missing_keys"])
        body = "" if net.base_model is net else f"{net.base_model_prefix}."
        # The layers that these classes add to a classifier's body.
        new = "norm" if auto_class == "AutoBackbone" else "pooler"
        if lacking := sorted(k for k in missing if k.startswith(body) and new not in k):
            raise UserError(f"{self.spec} has no weights for {', '.join(lacking[:5])}. Choose another model.")
        take_rgb(net, self.pixels.channels)
        return net.train(), not missing

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        """In silence: transformers prints a table of keys whenever a head is new, which here is intended."""
        logging = self.library.logging
        level, hook = logging.get_verbosity(), logging.set_tqdm_hook(_only_download_bars)
        logging.set_verbosity_error()
        try:
            with offline() if Path(self.home).is_dir() else nullcontext(), downloading(self.spec):
                yield
        finally:
            logging.set_verbosity(level)
            logging.set_tqdm_hook(hook)

    def encoder(self, pretrained: bool) -> tuple[nn.Module, int]:
        """A network for `feature_maps`, and its patch size if it is a plain ViT, else 1."""
        patch = getattr(self.config, "patch_size", None)
        if isinstance(patch, int) and not hasattr(self.config, "depths"):
            net, _ = self.build("AutoModel", pretrained)
            net.pooler = None
        else:
            patch = 1
            backbone = self.supports("AutoBackbone")
            if backbone:
                self.config.out_features = self.config.stage_names[-4:]
            net, _ = self.build("AutoBackbone" if backbone else "AutoModel", pretrained)
        _freeze_unused(net)
        return net, patch


def feature_maps(net: Any, images: Tensor, patch: int) -> list[Tensor]:
    """B×C×h×w maps: the stages of a hierarchical network, or a plain ViT's last tokens on their grid."""
    if patch == 1:
        if hasattr(net, "out_features"):
            return list(net(images).feature_maps)
        return list(net(images, output_hidden_states=True).hidden_states)
    any_size = {"interpolate_pos_encoding": True} if _has_one_size(net) else {}
    rows, columns = images.shape[2] // patch, images.shape[3] // patch
    tokens = net(images, **any_size).last_hidden_state
    patches = tokens[:, tokens.shape[1] - rows * columns :]  # class and register tokens come first
    return [patches.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)]


def create_classifier(spec: str, request: Request) -> Model:
    source = Source(spec, request.card.options)
    net, changes = _with_head(source, "AutoModelForImageClassification", request)
    options = source.options
    if _has_one_size(net):
        side = source.config.image_size
        changes["input_size"] = (side, side) if isinstance(side, int) else tuple(side)
        options = options | {"fixed_size": True}
    elif isinstance(patch := getattr(source.config, "patch_size", None), int):
        changes["input_size"] = nearest_multiple(request.card.input_size, patch)
    return _wrapped(net, source, request, options, changes)


def create_segmenter(source: Source, request: Request) -> Model:
    net, changes = _with_head(source, "AutoModelForSemanticSegmentation", request)
    return _wrapped(net, source, request, source.options | {"size_multiple": 32}, changes)


def _with_head(source: Source, auto_class: str, request: Request) -> tuple[Any, dict[str, Any]]:
    classes = request.card.classes
    if request.pretrained:
        net, has_head = source.build(auto_class, pretrained=True)
        own = [net.config.id2label[index] for index in range(net.config.num_labels)]
        if has_head and request.keep_head:
            # ImageNet has two classes called "crane", and class names must differ.
            counts = Counter(own)
            return net, {
                "classes": [f"{name}, #{i}" if counts[name] > 1 else name for i, name in enumerate(own)]
            }
        replace_class_layers(net, len(own), len(classes))
        return net, {}
    source.config.id2label = dict(enumerate(classes))
    return source.build(auto_class, pretrained=False)[0], {}


def _wrapped(
    net: Any, source: Source, request: Request, options: dict[str, Any], changes: dict[str, Any]
) -> Model:
    spread_first_convolution(net, request.card.bands)
    _freeze_unused(net)
    if source.pixels.channels != Pixels().channels:
        options = options | {"checkpoint_channels": list(source.pixels.channels)}
    card = request.describe(source.spec, options, **changes)
    # The card names the classes, and a thousand labels would bury the rest of it.
    card.options["hf_config"].pop("id2label", None)
    card.options["hf_config"].pop("label2id", None)
    model = Model(net, with_normalisation(card, source.mean, source.std))
    model.trained = "classes" in changes
    return model


def _has_one_size(net: nn.Module) -> bool:
    return "interpolate_pos_encoding" in inspect.signature(net.forward).parameters


def _freeze_unused(net: nn.Module) -> None:
    """DDP waits for a gradient for every parameter, and the mask token is for pretraining only."""
    for name, weight in net.named_parameters():
        if name.endswith("mask_token"):
            weight.requires_grad_(False)


def _without_code(settings: Any) -> Any:
    """Drops the settings through which a configuration can name code or kernels to fetch."""
    if isinstance(settings, list):
        return [_without_code(value) for value in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        key: _without_code(value)
        for key, value in settings.items()
        if key not in ("auto_map", "quantization_config", "use_kernels") and "_implementation" not in key
    }


def _only_download_bars(make: Any, arguments: tuple[Any, ...], settings: dict[str, Any]) -> Any:
    return make(*arguments, **settings | ({"disable": True} if settings.get("unit") != "B" else {}))
