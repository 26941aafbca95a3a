"""Where a model attends: the queries and keys of its self-attention, and the energy of its last stage."""

from dataclasses import replace

from torch import Tensor, nn

from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.layers.stages import find_stages
from visdistill.distillation.layers.taps import Taps, evaluating
from visdistill.distillation.layers.trace import Call, Trace

# A projection's name, and where queries or keys lie in it: (which part, of how many equal parts).
_QUERIES = {"q": (0, 1), "query": (0, 1), "q_proj": (0, 1), "qkv": (0, 3)}
_KEYS = {"k": (0, 1), "key": (0, 1), "k_proj": (0, 1), "kv": (0, 2), "qkv": (1, 3)}


def find_queries_and_keys(trace: Trace, layer: Layer) -> tuple[Layer, Layer] | None:
    """Queries and keys, as d×h×w maps, of the last attention block that ends no later than `layer`."""
    ends = [number for number, call in enumerate(trace.calls) if call.path == layer.source]
    for call in reversed(trace.calls[: ends[layer.call] + 1] if ends and layer.origin != "signal" else []):
        # A window's projections say nothing of which distant places attend to each other.
        if any(word in type(call.module).__name__ for word in ("Window", "Swin")):
            return None
        queries, keys = _projection(call, _QUERIES, "queries"), _projection(call, _KEYS, "keys")
        if queries and keys:
            return queries, keys
    return None


def last_stage_attention(model: nn.Module, images: Tensor) -> Tensor:
    """Where the last stage responds: B×h×w, the sum of its squared channels, scaled to 0..1 in each image."""
    layer = find_stages(Trace(model, images[:1]))[-1]
    with evaluating(model):
        features = Taps(model, [layer], "model").read(images.to(next(model.parameters(), images).device))
    energy = features[layer.name].float().square().sum(dim=1)
    energy = energy - energy.amin(dim=(1, 2), keepdim=True)
    return energy / energy.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)


def _projection(block: Call, places: dict[str, tuple[int, int]], label: str) -> Layer | None:
    for call in block.children:
        place = places.get(call.path.rpartition(".")[2])
        if place and (layer := call.layer) and layer.is_map:
            part, parts = place
            width = layer.shape[0] // parts
            channels = (part * width, (part + 1) * width)
            return replace(
                layer, name=f"{layer.name}:{label}", shape=(width, *layer.shape[1:]), channels=channels
            )
    return None
