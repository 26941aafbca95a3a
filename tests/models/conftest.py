import pytest


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """Small transformers models in folders, as `hf:FOLDER` specs by name."""
    import transformers as hf

    vit = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    labels = {"id2label": {0: "cat", 1: "dog", 2: "bird", 3: "fish"}}
    segformer = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    nets = {
        "dinov2": hf.Dinov2Model(hf.Dinov2Config(image_size=56, patch_size=14, **vit)),
        "vit": hf.ViTForImageClassification(
            hf.ViTConfig(image_size=32, intermediate_size=16, **vit, **labels)
        ),
        "resnet": hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, **labels)
        ),
        "segformer": hf.SegformerForSemanticSegmentation(
            hf.SegformerConfig(decoder_hidden_size=8, **segformer, **labels)
        ),
    }
    root = tmp_path_factory.mktemp("hub")
    for name, net in nets.items():
        net.save_pretrained(root / name)
    (root / "vit/preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": 0.25}')
    return {name: f"hf:{root / name}" for name in nets}
