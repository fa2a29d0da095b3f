"""Copies a model into one flat graph of opset 21 operators, in which every shape is known.

One walk in topological order inlines functions, takes constant branches, upgrades operators, infers
shapes and folds constants, since each of these can depend on the others. The model's own shape
annotations are ignored, and the model is left unchanged.

A layer that can't be compiled becomes a placeholder whose outputs have no shape, and so does every
layer that depends on it. Only the first has a `Blocker`, which counts only if an output needs it.
"""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from glowbridge.core.errors import Blocker, ModelError
from glowbridge.graph.builder import Builder, unknown_shape
from glowbridge.graph.custom_ops import is_custom, normalized_node
from glowbridge.graph.editor import add_output, detach
from glowbridge.graph.lengths import OpenSizeError
from glowbridge.graph.network import NO_NEGATIVE_INDICES, PART_OF, describe_layer
from glowbridge.graph.schemas import BLOCKER, Refusal, check_signature
from glowbridge.graph.subgraphs import CONTROL_OPERATORS, outer_values, subgraphs
from glowbridge.graph.symbolic.conditions import LengthRefusal, cannot_pass
from glowbridge.graph.traits import Trait, has_trait
from glowbridge.graph.values import integers_of, name_of
from glowbridge.normalize.auto_pad import AutoPads
from glowbridge.normalize.computed_lengths import ComputedBounds, ComputedLengths
from glowbridge.normalize.control_flow import ControlFlowBuilder
from glowbridge.normalize.empty_case import without_empty_case
from glowbridge.normalize.extensions import decompose, is_extension
from glowbridge.normalize.functions import standard_function
from glowbridge.normalize.no_ops import eliminate_no_op, read_tensor
from glowbridge.normalize.nonzero_count import count_nonzero, is_only_counted
from glowbridge.normalize.opset_upgrade import upgrade
from glowbridge.normalize.random_operators import SEEDED_OPERATORS, NoiseBuilder
from glowbridge.normalize.sequences import AnyValue, AnyValues, fold_sequence_op

LENGTH_REFUSAL = "length_refusal"  # A placeholder has that refusal under this `meta` key.


@dataclass(frozen=True)
class _Scope:
    """The main graph or one call of a function, including the branches inside it."""

    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Mapping[str, ir.Attr] = field(default_factory=dict)
    copies: MutableMapping[ir.Value, AnyValue | None] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)  # Each of its nodes gets this.


def flatten(
    model: ir.Model, inputs: Mapping[str, ir.Value], pads: AutoPads, bounds: ComputedBounds
) -> ir.Graph:
    """Returns the flat graph. `inputs` has a new input or a constant for each of the model's."""
    return _Flattener(model, pads, bounds).run(inputs)


class _Flattener:
    def __init__(self, model: ir.Model, pads: AutoPads, bounds: ComputedBounds) -> None:
        self._model, self._pads = model, pads
        self._builder = Builder(model.graph.name)
        self._control = ControlFlowBuilder(self._builder)
        self._computed = ComputedLengths(self._builder, bounds)
        self._noise = NoiseBuilder(self._builder, model.graph)
        # The outputs of placeholders that would be constants if the shapes were known.
        self._foldable: set[ir.Value] = set()

    def run(self, inputs: Mapping[str, ir.Value]) -> ir.Graph:
        source, graph = self._model.graph, self._builder.graph
        graph.inputs.extend(value for value in inputs.values() if value.const_value is None)
        scope = _Scope(self._model.opset_imports)
        scope.copies.update({v: inputs[name_of(v)] for v in source.inputs if v.name in inputs})
        results = dict(zip(source.outputs, self._walk(source, scope), strict=True))
        for original, result in results.items():
            if not isinstance(result, ir.Value):
                raise ModelError(f"the output {original.name!r} is not a tensor")
            add_output(graph, name_of(original), result)
        self._noise.finish(graph)
        return graph

    def _walk(self, graph: ir.Graph, scope: _Scope) -> list[AnyValue | None]:
        for node in graph:
            self._visit(node, scope)
        return [self._look_up(value, scope, "an output") for value in graph.outputs]

    def _enter(self, scope: _Scope, graph: ir.Graph, inputs: AnyValues) -> list[AnyValue | None]:
        """Flattens a subgraph on these inputs, without adding its values to the enclosing scope."""
        if len(inputs) != len(graph.inputs):
            raise Refusal(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        own = dict(zip(graph.inputs, inputs, strict=True))
        return self._walk(graph, replace(scope, copies=ChainMap(own, scope.copies)))

    def _look_up(self, value: ir.Value | None, scope: _Scope, reader: str) -> AnyValue | None:
        """Returns the copy of one of the model's values. An initializer is copied on first use."""
        if value is None:
            return None
        if value not in scope.copies:
            try:
                if value.const_value is None:
                    raise Refusal(f"{reader} reads it, but nothing in the model defines it")
                scope.copies[value] = read_tensor(value.const_value, name_of(value))
            except Refusal as refusal:
                blocker = Blocker(f"tensor {value.name!r}", refusal.cause, refusal.remedy)
                scope.copies[value] = self._placeholder("Undefined", [], 1, blocker)[0]
        return scope.copies[value]

    def _visit(self, original: ir.Node, scope: _Scope) -> None:
        node = _resolve(original, scope)
        layer = describe_layer(node)
        operands = [self._look_up(value, scope, layer) for value in original.inputs]
        self._builder.layer = name_of(node)
        results: AnyValues
        try:
            if is_only_counted(original, operands):
                results = self._placeholder(node.op_type, operands, 1, None)
            else:
                results = self._translate(node, operands, scope)
        except (Refusal, OpenSizeError) as error:
            detach(node)
            refusal = error if isinstance(error, Refusal) else cannot_pass(error.sizes)
            blocker = Blocker(layer, refusal.cause, refusal.remedy)
            results = self._placeholder(node.op_type, operands, len(node.outputs), blocker)
            if isinstance(refusal, LengthRefusal):
                self._builder.graph[-1].meta[LENGTH_REFUSAL] = refusal
        for output, result in zip(original.outputs, results, strict=False):
            scope.copies[output] = result
            if isinstance(result, ir.Value) and output.name and not _is_operand(operands, result):
                _rename_result(result, scope.prefix + output.name, name_of(node))

    def _translate(
        self, node: ir.Node, operands: list[AnyValue | None], scope: _Scope
    ) -> AnyValues:
        """Returns the values that replace the outputs of `node`, which has no inputs yet."""
        if is_custom(node):
            return self._custom(node, operands)
        if function := self._model.functions.get(node.op_identifier()):
            return self._call(function, node, operands)
        tensors = [value for value in operands if isinstance(value, ir.Value)]
        if not is_extension(node):
            check_signature(node, [value is not None for value in operands])
        elif all(value.shape is not None for value in tensors):
            return decompose(self._builder, node, operands, partial(self._inline, name_of(node)))
        if node.op_type in CONTROL_OPERATORS or any(v.shape is None for v in tensors):
            return self._control_flow_or_defer(node, operands, scope)
        if (item := fold_sequence_op(self._builder, node, operands)) is not None:
            return [item]
        node.resize_inputs(len(operands))
        for index, value in enumerate(operands):
            node.replace_input_with(index, value if isinstance(value, ir.Value) else None)

        results: AnyValues | None = upgrade(self._builder, node)
        if results is None:
            self._pads.make_explicit(self._builder, node)
            results = eliminate_no_op(self._builder, node)
        if results is None and node.op_type in SEEDED_OPERATORS:
            results = [self._noise.build(node, scope.prefix + name_of(node.outputs[0]))]
        if results is None:
            results = self._computed.build(node)
        if results is None and (function := standard_function(node)):
            node.metadata_props.setdefault(PART_OF, f"{node.op_type} {node.name}")
            results = self._call(function, node, node.inputs)
        if results is None:
            return self._builder.add(node)
        detach(node)
        return results

    def _custom(self, node: ir.Node, operands: list[AnyValue | None]) -> AnyValues:
        tensors = [value for value in operands if not isinstance(value, list)]
        if len(tensors) != len(operands):
            raise Refusal("a C function can't take its sequence of tensors")
        if any(value is not None and value.shape is None for value in tensors):
            return self._placeholder(node.op_type, operands, len(node.outputs), None)
        return self._builder.add(normalized_node(node, tensors))

    def _call(
        self, function: ir.Function, node: ir.Node, operands: AnyValues
    ) -> list[AnyValue | None]:
        """Inlines a function, and returns its outputs."""
        if len(operands) > len(function.inputs) or len(node.outputs) > len(function.outputs):
            raise Refusal("it has more operands or outputs than its definition")
        defaults = {
            name: attr for name, attr in function.attributes.items() if attr.value is not None
        }
        scope = _Scope(
            {**self._model.opset_imports, **function.opset_imports},
            f"{node.name}/",
            {**defaults, **node.attributes},
            dict.fromkeys(function.inputs) | dict(zip(function.inputs, operands, strict=False)),
            node.metadata_props,
        )
        for inner in function:
            self._visit(inner, scope)
        wanted = function.outputs[: len(node.outputs)]
        return [self._look_up(value, scope, "an output") for value in wanted]

    def _inline(self, layer: str, function: ir.Function, operands: AnyValues) -> ir.Value:
        """Inlines a function of one output as a part of `layer`."""
        [result] = self._call(function, ir.node(function.name, [], name=layer), operands)
        self._builder.layer = layer
        assert isinstance(result, ir.Value)
        return result

    def _control_flow_or_defer(
        self, node: ir.Node, operands: list[AnyValue | None], scope: _Scope
    ) -> AnyValues:
        """Handles control flow, and layers whose input shapes are unknown.

        The latter become placeholders, and are blockers only for faults of their own.
        """
        tensors = [value for value in operands if isinstance(value, ir.Value)]
        if node.op_type == "If" and (condition := integers_of(tensors[0])):
            branch = node.attributes["then_branch" if condition[0] else "else_branch"].as_graph()
            if len(branch.outputs) != len(node.outputs):
                raise Refusal("its branch has another number of outputs")
            return self._walk(branch, scope)
        if node.op_type == "If" and tensors[0].shape is not None:
            walk = partial(self._walk, scope=scope)
            if results := without_empty_case(node, tensors[0], walk, self._computed.limit_of):
                return results
        if node.op_type in CONTROL_OPERATORS:
            captured = [scope.copies.get(v) for g in subgraphs(node) for v in outer_values(g)]
            for item in (*operands, *captured):
                tensors += [] if item is None else item if isinstance(item, list) else [item]
            if all(value.shape is not None for value in tensors):
                return self._control.build(node, operands, partial(self._enter, scope))
            operands = list(tensors)
        elif (count := count_nonzero(self._builder, node, tensors[0])) is not None:
            return [count]
        foldable = has_trait(node, Trait.READS_SHAPE) or all(
            value.const_value is not None or value in self._foldable for value in tensors
        )
        if node.op_type == "Unique" and not foldable:
            raise unknown_shape(node)
        results = self._placeholder(node.op_type, operands, len(node.outputs), None)
        if foldable:
            self._foldable.update(results)
        return results

    def _placeholder(
        self, op_type: str, operands: AnyValues, count: int, blocker: Blocker | None
    ) -> list[ir.Value]:
        tensors = [value for value in operands if isinstance(value, ir.Value)]
        node = ir.node(op_type, tensors, num_outputs=count, graph=self._builder.graph)
        node.meta[BLOCKER] = blocker
        return list(node.outputs)


def _resolve(original: ir.Node, scope: _Scope) -> ir.Node:
    """Copies a node without its inputs, and fills in its name, opset and function attributes."""
    attributes = []
    for attribute in original.attributes.values():
        reference = attribute.ref_attr_name
        if (given := scope.arguments.get(reference) if reference else attribute) is not None:
            attributes.append(ir.Attr(attribute.name, given.type, given.value))
    named = [index for index, output in enumerate(original.outputs) if output.name]
    name = original.name or (original.outputs[named[0]].name if named else original.op_type)
    outputs = original.outputs[: max(named, default=0) + 1]
    return ir.Node(
        original.domain,
        original.op_type,
        [],
        attributes,
        overload=original.overload,
        outputs=[ir.Value(name=value.name) for value in outputs],
        version=scope.opsets.get(original.domain, 0),
        name=f"{scope.prefix}{name}",
        metadata_props={
            **scope.metadata,
            **{k: v for k, v in original.metadata_props.items() if k == NO_NEGATIVE_INDICES},
        },
    )


def _is_operand(operands: AnyValues, value: ir.Value) -> bool:
    return any(value is item or (isinstance(item, list) and value in item) for item in operands)


def _rename_result(value: ir.Value, name: str, layer: str) -> None:
    """Gives a layer's output, and the last node that the layer became, the user's names."""
    producer = value.producer()
    if not value.is_graph_input():
        value.name = name
    if producer is not None and name_of(producer).startswith(f"{layer}/"):
        producer.name = layer
