"""Rules for convolutions, pooling and other operations on a batch of images."""

import tensorflow as tf

from strategies.partitioning.rules.query import Query, Split, rule, with_entry


@rule("""
    AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D Conv2D Conv3D DepthToSpace
    DepthwiseConv2dNative ExtractImagePatches LRN MaxPool MaxPool3D ResizeArea ResizeBicubic
    ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate SpaceToDepth
""")
def _on_images(query: Query) -> Split | None:
    return query.only_first(0) if query.axis == 0 and query.rank >= 4 else None


@rule("ImageProjectiveTransformV3")
def _projective_transform(query: Query) -> Split | None:
    """Its second input has one transform for each image, or one for all."""
    return Split({0: 0, 1: 0}, 0) if (query.position, query.axis) == (0, 0) else None


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(query: Query) -> Split | None:
    """The first input of a transposed convolution is the shape of its output."""
    if (query.position, query.axis) != (2, 0):
        return None
    shape = query.sizes(0)
    if len(shape) != query.rank:
        return None

    def own_shape() -> tf.Tensor:
        return with_entry(shape, 0, query.partition.local_length(shape[0].value))

    return Split({2: 0}, 0, shape=own_shape)
