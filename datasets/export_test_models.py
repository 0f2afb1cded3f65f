"""Rebuilds the small ViT and GPT-2 that the tests run. Needs the `export` extra."""

from pathlib import Path

from transformers import GPT2Config, ViTConfig

from passlab.datasets.export import export, seeded

FOLDER = Path(__file__).parents[1] / "tests" / "devices"
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
SIZES |= {"initializer_range": 0.1}
RECIPES = {
    "vit": (ViTConfig(**SIZES, intermediate_size=50, image_size=28, patch_size=7), "image"),
    "gpt2": (GPT2Config(**SIZES, vocab_size=1027, n_positions=64), "decoder"),
}

if __name__ == "__main__":
    for name, (config, task) in RECIPES.items():
        export(seeded(config, task, "sdpa"), "torchscript", FOLDER / f"small_{name}.onnx")
