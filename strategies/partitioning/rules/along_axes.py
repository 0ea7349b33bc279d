"""Rules for operations that work along some axes, and leave the others alone."""

from strategies.partitioning.rules.query import Query, Split, rule


@rule("InTopKV2 SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _on_scores_and_labels(query: Query) -> Split | None:
    return Split({0: 0, 1: 0}, 0) if query.axis == 0 else None


@rule("FFT HSVToRGB IFFT IRFFT LogSoftmax NthElement RFFT RGBToHSV Softmax TopKV2")
def _on_the_last_axis(query: Query) -> Split | None:
    return query.only_first(query.axis) if query.axis < query.rank - 1 else None


@rule("""
    Cholesky FFT2D IFFT2D IRFFT2D MatrixBandPart MatrixDeterminant MatrixDiagPartV3 MatrixInverse
    RFFT2D
""")
def _on_the_last_two_axes(query: Query) -> Split | None:
    return query.only_first(query.axis) if query.axis < query.rank - 2 else None


@rule("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll SplitV")
def _along_other_axes(query: Query) -> Split | None:
    if query.position > 0 or query.axis in query.axes(-1):
        return None
    return query.only_first(query.axis)
