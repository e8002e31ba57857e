"""A small residual network for photographs, sized for adversarial training on a CPU."""

from keras import KerasTensor, layers

_FILTER_COUNTS = (48, 96, 192)
_MAX_GRID_SIZE = 16


def _add_convolution(x: KerasTensor, filters: int, kernel_size: int, stride: int) -> KerasTensor:
    x = layers.Conv2D(
        filters, kernel_size, stride, "same", use_bias=False, kernel_initializer="he_normal"
    )(x)
    return layers.Activation("silu")(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x))


def build_photo_body(x: KerasTensor) -> KerasTensor:
    """Returns pooled features of three stages, each a strided and a residual convolution.

    The first convolution maps disjoint patches to a grid of at most 16×16, so the cost of the rest
    does not grow with the image.
    """
    patch_size = -(-max(x.shape[1:3]) // _MAX_GRID_SIZE)
    for index, filters in enumerate(_FILTER_COUNTS):
        kernel_size, stride = (3, 2) if index else (patch_size, patch_size)
        x = _add_convolution(x, filters, kernel_size, stride)
        x = layers.Add()([x, _add_convolution(x, filters, 3, 1)])
    return layers.GlobalAveragePooling2D()(x)
