"""What a model does when it runs, as plain arrays.

An *op* is one instance of a node: each counted step lists the nodes that it needs, in the order of
execution, and each call, If or While is followed by its bodies, expanded in place. A loop's body
stands once. So one node may have many ops. The arguments and results of a body are not ops: a read
leads straight to the tensor's real producer, across any number of calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tf_cluster_pass.arrays import BoolArray, FloatArray, IntArray

NONE = -1


@dataclass(frozen=True, eq=False)
class Trace:
    graph_names: Sequence[str]
    step_names: Sequence[str]

    # By op. Every tensor is produced before it is read, and the ops of a step are adjacent.
    op_graph: IntArray  # an index into `graph_names`
    op_node: IntArray
    op_step: IntArray  # NONE for the owner of a weight that no counted step runs; these come first
    op_caller: IntArray  # the call, If or While op whose body holds it, or NONE
    op_repeats: FloatArray  # how often it runs in one step
    op_seconds: FloatArray  # for all of its repeats, on a CPU of speed 1
    op_floor_bytes: IntArray  # its device holds this much beside weights, whatever the placement
    op_weight: IntArray  # the weight that it owns (it is a variable or a Const), or NONE

    # By tensor, sorted by producer.
    tensor_op: IntArray
    tensor_slot: IntArray
    tensor_bytes: IntArray  # what crosses when another device reads it; 0 for a resource handle
    tensor_weight: IntArray  # the weight that it is a handle or a view of, or NONE

    # By read, sorted by reader. Control edges are not reads.
    read_op: IntArray
    read_tensor: IntArray

    # By weight: variables and Consts, each once. It lives on the device of its owner.
    weight_bytes: IntArray  # rounded as the allocator does
    weight_names: Sequence[str]
    weight_op: IntArray  # the owner's first op, so the owner is op_graph and op_node there
    weight_is_variable: BoolArray

    # By use: the op computes with the weight, or writes it. Reads, Identity and Enter do not count.
    use_op: IntArray
    use_weight: IntArray

    def __len__(self) -> int:
        return len(self.op_node)
