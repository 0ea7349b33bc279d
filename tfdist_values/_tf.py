"""Every import from TensorFlow's private modules, for both packages."""

import tensorflow as tf

try:
    from tensorflow.core.framework import tensor_pb2
    from tensorflow.core.function.polymorphism import function_type
    from tensorflow.core.function.trace_type import default_types
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.autograph.core import ag_ctx
    from tensorflow.python.autograph.core import config as autograph_config
    from tensorflow.python.autograph.impl import api as autograph_api
    from tensorflow.python.autograph.operators import control_flow as autograph_control_flow
    from tensorflow.python.checkpoint import checkpoint, functional_saver, tensor_callable
    from tensorflow.python.data.experimental.ops import distribute as data_distribute
    from tensorflow.python.data.ops import dataset_ops, multi_device_iterator_ops, optional_ops
    from tensorflow.python.data.util import nest as data_nest
    from tensorflow.python.data.util import structure
    from tensorflow.python.distribute import device_util, distribute_lib, tpu_strategy
    from tensorflow.python.eager import context, lift_to_graph, record, tape
    from tensorflow.python.eager.polymorphic_function import (
        concrete_function,
        function_context,
        polymorphic_function,
    )
    from tensorflow.python.framework import (
        auto_control_deps,
        composite_tensor,
        config,
        constant_op,
        func_graph,
        kernels,
        op_def_registry,
        ops,
        random_seed,
        tensor_util,
        type_spec_registry,
    )
    from tensorflow.python.ops import (
        control_flow_util,
        control_flow_util_v2,
        gen_math_ops,
        gen_nn_ops,
        gen_random_ops,
        gen_resource_variable_ops,
        gen_stateless_random_ops_v2,
        gradients_util,
        handle_data_util,
        nn_impl_distribute,
        resource_variable_ops,
        script_ops,
        summary_ops_v2,
    )
    from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for
    from tensorflow.python.profiler import profiler_v2
    from tensorflow.python.saved_model import load as saved_model_load
    from tensorflow.python.saved_model import save as saved_model_save
    from tensorflow.python.saved_model import save_context
    from tensorflow.python.trackable import base as trackable
    from tensorflow.python.trackable import resource as trackable_resource
    from tensorflow.python.training.saving import saveable_object_util
    from tensorflow.python.util import tf_stack
except ImportError as error:
    raise ImportError(
        f"TensorFlow {tf.__version__} lacks a module that tfdist-values needs ({error}). Install "
        "a TensorFlow that its README lists as tested."
    ) from error
