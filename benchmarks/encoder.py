"""Compares the encoder's features and speed with those of `transformers`, on the same weights.

python benchmarks/encoder.py photos/ [ENCODER]
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

from tfrobust.modalities.images import encoders

IMAGE_COUNT = 64
MIN_COSINE_SIMILARITY = 0.99


def compute_reference_features(model: torch.nn.Module, pixels: np.ndarray) -> np.ndarray:
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    with torch.no_grad():
        tokens = model(torch.tensor(pixels).permute(0, 3, 1, 2), **options).last_hidden_state
    return torch.nn.functional.normalize(tokens[:, 0]).numpy()


def compare_encoders(image_directory: str, name: str = encoders.DEFAULT_ENCODER) -> int:
    encoder = encoders.load_encoder(name)
    revision = encoders.DEFAULT_REVISION if name == encoders.DEFAULT_ENCODER else "main"
    reference = transformers.AutoModel.from_pretrained(name, revision=revision).eval()
    preprocessor_path = hf_hub_download(name, "preprocessor_config.json", revision=revision)
    preprocessor = json.loads(Path(preprocessor_path).read_text())
    paths = sorted(Path(image_directory).rglob("*.jpg"))[:IMAGE_COUNT]
    size = (encoder.image_size,) * 2
    images = np.stack([Image.open(path).convert("RGB").resize(size) for path in paths])
    pixels = np.float32((images / 255 - preprocessor["image_mean"]) / preprocessor["image_std"])
    functions = {
        "tfrobust": lambda: encoder.compute_features(images),
        "transformers": lambda: compute_reference_features(reference, pixels),
    }
    features = []
    for library, compute_features in functions.items():
        compute_features()
        start_time = time.process_time()
        features.append(compute_features())
        print(f"{library}: {len(images) / (time.process_time() - start_time):.1f} images / CPU s")
    similarity = np.sum(features[0] * features[1], 1)
    print(f"Cosine similarity: mean {similarity.mean():.5f}, minimum {similarity.min():.5f}")
    return int(similarity.min() < MIN_COSINE_SIMILARITY)


if __name__ == "__main__":
    sys.exit(compare_encoders(*sys.argv[1:]))
