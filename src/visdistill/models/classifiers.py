"""Classification models by name."""

import timm
from timm.data import infer_imagenet_subset
from torch import Tensor, nn

from visdistill.errors import UserError
from visdistill.models import huggingface, torchvision_models
from visdistill.models.bands import spread_first_convolution, with_normalisation
from visdistill.models.classes import imagenet_classes
from visdistill.models.encoders import Encoder, create_encoder, is_timm, only_size, statistics
from visdistill.models.model import Model
from visdistill.models.outputs import class_layers
from visdistill.models.request import Request, downloading


class PooledClassifier(nn.Module):
    """A linear layer on the mean of the last map, for encoders that bring no classifier."""

    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.classifier = nn.Linear(encoder.channels[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.encoder(images)[-1].mean((2, 3)))


def create_classifier(spec: str, request: Request) -> Model:
    if spec.startswith("torchvision:"):
        return torchvision_models.create_classifier(spec, request)
    if spec.startswith("hf:"):
        return huggingface.create_classifier(spec, request)
    if "/" in spec:
        raise UserError(
            f"{spec!r} is no model folder, and a classifier takes no head. Name a timm model alone, such as "
            "'resnet50', or a hub model as 'hf:ID'."
        )
    if is_timm(spec):
        return _create_timm(spec, request)
    encoder = create_encoder(spec, request.card.bands, request.pretrained)
    card = with_normalisation(request.describe(spec, {}), encoder.mean, encoder.std)
    return Model(PooledClassifier(encoder, len(card.classes)), card)


def _create_timm(name: str, request: Request) -> Model:
    card = request.card
    own = _own_classes(name) if request.keep_head else None
    settings, size = {}, card.input_size
    if native_size := only_size(name):
        # Position embeddings are resampled for fine-tuning. Weights used as they are keep their size.
        if not card.options and (own or request.checkpoint):
            size = native_size
        settings = {"img_size": size} if size != native_size else {}
    with downloading(name, request.pretrained):
        net = timm.create_model(name, request.pretrained, num_classes=len(own or card.classes), **settings)
    if own is None:
        # timm scales a new head by its class count, so with few classes its first errors wreck the encoder.
        for layer in class_layers(net, len(card.classes)).values():
            nn.init.normal_(layer.weight, std=0.01)
    spread_first_convolution(net, card.bands)
    options = {"fixed_size": True} if native_size else {}
    card = request.describe(name, options, input_size=size, **({"classes": own} if own else {}))
    model = Model(net, with_normalisation(card, *statistics(name)))
    model.trained = own is not None
    return model


def _own_classes(name: str) -> list[str] | None:
    config = timm.get_pretrained_cfg(name)
    subset = config and infer_imagenet_subset(config.to_dict())
    return imagenet_classes(subset) if subset else None
