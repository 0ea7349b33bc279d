"""Rules for operations that treat each element by itself."""

import tensorflow as tf

from strategies.partitioning.rules.query import RULES, Query, Split, by_labels, from_the_end, rule


@rule("""
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh
    BesselI0e BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil
    ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu Equal Erf Erfc Erfinv Exp
    Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity Igamma Igammac Imag Inv Invert
    IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Pow
    PreventGradient Real RealDiv Reciprocal Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu
    Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square SquaredDifference
    StaticRegexReplace StopGradient StringLower StringToHashBucketFast StringToHashBucketStrong
    StringToNumber Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike
""")
def _elementwise(query: Query) -> Split | None:
    op = query.op
    labels = [from_the_end(tensor.shape.rank) for tensor in op.inputs]
    return by_labels(query, labels, from_the_end(op.outputs[0].shape.rank))


def is_elementwise(op_type: str) -> bool:
    """Returns whether operations of a type treat each element by itself, with broadcasting."""
    return RULES.get(op_type) is _elementwise


@rule("Select")
def _select(query: Query) -> Split | None:
    """The condition of a `Select` may be a vector, which stands for the first axis."""
    labels = [range(tensor.shape.rank) for tensor in query.op.inputs]
    return by_labels(query, labels, labels[1])


@rule("BiasAdd")
def _bias_add(query: Query) -> Split | None:
    channels = 1 if query.op.get_attr("data_format") == b"NCHW" else query.rank - 1
    return query.only_first(query.axis) if query.axis != channels else None


@rule("Bitcast")
def _bitcast(query: Query) -> Split | None:
    return query.only_first(query.axis) if query.axis < query.op.outputs[0].shape.rank else None


@rule("EnsureShape")
def _ensure_shape(query: Query) -> Split | None:
    shape = query.op.outputs[0].shape.as_list()
    shape[query.axis] = None
    return query.only_first(query.axis, lambda local: tf.ensure_shape(local, shape))
