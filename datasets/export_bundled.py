"""Rebuilds the small models that ship with passlab. Needs the `export` extra."""

from pathlib import Path

from transformers import BertConfig, LlamaConfig, ResNetConfig

from passlab.datasets.export import export, seeded

FOLDER = Path(__file__).parents[1] / "passlab" / "datasets" / "bundled"
TRANSFORMER = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
CNN = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2], "image_size": 64}
RECIPES = {
    "tiny_cnn": (ResNetConfig(num_labels=10, **CNN), "image", "torchscript"),
    "tiny_encoder": (BertConfig(**TRANSFORMER), "encoder", "torchscript"),
    "tiny_decoder": (
        LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, **TRANSFORMER),
        "decoder",
        "dynamo",
    ),
}

if __name__ == "__main__":
    for name, (config, task, exporter) in RECIPES.items():
        export(seeded(config, task), exporter, FOLDER / f"{name}.onnx")
