"""Every import from TensorFlow's private modules, for both packages."""

from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.autograph.operators import control_flow as autograph_control_flow
from tensorflow.python.checkpoint import (
    checkpoint,
    checkpoint_management,
    functional_saver,
    tensor_callable,
)
from tensorflow.python.data.experimental.ops import distribute as data_distribute
from tensorflow.python.data.ops import dataset_ops, iterator_ops, optional_ops
from tensorflow.python.data.util import nest as data_nest
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import collective_util, device_util, distribute_lib, tpu_strategy
from tensorflow.python.eager import context, lift_to_graph, record, tape
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    function_context,
    polymorphic_function,
)
from tensorflow.python.framework import (
    auto_control_deps,
    auto_control_deps_utils,
    composite_tensor,
    func_graph,
    op_callbacks,
    ops,
    type_spec,
    type_spec_registry,
)
from tensorflow.python.ops import (
    control_flow_util,
    gradients_util,
    handle_data_util,
    resource_variable_ops,
    script_ops,
    summary_ops_v2,
)
from tensorflow.python.saved_model import save_context
from tensorflow.python.trackable import base as trackable
