"""Inference with a vision transformer (arXiv 2010.11929) stored in the Hugging Face format."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

# For each `model_type`, the names of a block's LayerNorms and of its two MLP layers.
LAYER_NAMES = {
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
}
_PATCH_PROJECTION = "embeddings.patch_embeddings.projection"


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionTransformer:
    """Maps normalized RGB images (N, H, W, 3) to the final class token (N, hidden_size).

    Attributes:
        weights: The checkpoint's tensors by name, in PyTorch's axis order.
        model_type: A key of `LAYER_NAMES`.
    """

    weights: Mapping[str, np.ndarray]
    model_type: str
    block_count: int
    head_count: int
    layer_norm_epsilon: float

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        attention_norm, mlp_norm, expansion, contraction = LAYER_NAMES[self.model_type]
        tokens = self._embed_patches(images)
        for index in range(self.block_count):
            block = f"encoder.layer.{index}."
            context = self._apply_layer_norm(tokens, block + attention_norm)
            queries = context
            if index == self.block_count - 1:  # Only the class token of the last block is read.
                tokens, queries = tokens[:, :1], context[:, :1]
            update = self._apply_attention(queries, context, block + "attention.")
            tokens += update * self.weights.get(block + "layer_scale1.lambda1", 1.0)
            hidden = self._apply_layer_norm(tokens, block + mlp_norm)
            hidden = tf.nn.gelu(self._apply_linear(hidden, block + expansion))
            update = self._apply_linear(hidden, block + contraction)
            tokens += update * self.weights.get(block + "layer_scale2.lambda1", 1.0)
        return self._apply_layer_norm(tokens[:, 0], "layernorm")

    def _embed_patches(self, images: tf.Tensor) -> tf.Tensor:
        """Returns the class token and the patch tokens, with position embeddings added."""
        kernel = self.weights[_PATCH_PROJECTION + ".weight"].transpose(2, 3, 1, 0)
        patches = tf.nn.conv2d(images, kernel, len(kernel), "VALID")
        patches += self.weights[_PATCH_PROJECTION + ".bias"]
        _, height, width, hidden_size = patches.shape
        positions = self.weights["embeddings.position_embeddings"][0]
        grid_side = math.isqrt(len(positions) - 1)
        grid = positions[1:].reshape(grid_side, grid_side, hidden_size)
        patches += tf.image.resize(grid, (height, width), "bicubic")
        patches = tf.reshape(patches, [-1, height * width, hidden_size])
        class_token = self.weights["embeddings.cls_token"] + positions[0]
        return tf.concat([tf.zeros_like(patches[:, :1]) + class_token, patches], 1)

    def _apply_attention(self, queries: tf.Tensor, context: tf.Tensor, prefix: str) -> tf.Tensor:
        _, query_count, hidden_size = queries.shape
        head_size = hidden_size // self.head_count

        def project_heads(tokens: tf.Tensor, name: str) -> tf.Tensor:
            projected = self._apply_linear(tokens, f"{prefix}attention.{name}")
            heads = tf.reshape(projected, [-1, tokens.shape[1], self.head_count, head_size])
            return tf.transpose(heads, [0, 2, 1, 3])

        query, key = project_heads(queries, "query"), project_heads(context, "key")
        scores = tf.matmul(query, key, transpose_b=True) / math.sqrt(head_size)
        heads = tf.transpose(tf.nn.softmax(scores) @ project_heads(context, "value"), [0, 2, 1, 3])
        merged = tf.reshape(heads, [-1, query_count, hidden_size])
        return self._apply_linear(merged, prefix + "output.dense")

    def _apply_linear(self, x: tf.Tensor, name: str) -> tf.Tensor:
        kernel = self.weights[name + ".weight"].T
        # A 2-D product followed by bias_add runs as one fused kernel on a CPU.
        bias = self.weights.get(name + ".bias", np.zeros_like(kernel[0]))
        rows = tf.nn.bias_add(tf.reshape(x, [-1, len(kernel)]) @ kernel, bias)
        return tf.reshape(rows, [-1, *x.shape[1:-1], kernel.shape[1]])

    def _apply_layer_norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        normalized = (x - mean) * tf.math.rsqrt(variance + self.layer_norm_epsilon)
        return normalized * self.weights[name + ".weight"] + self.weights[name + ".bias"]
