"""Turns libllama's graph into a program of our own kernels.

Every node that the logits depend on must be known here, and every input by its name. Anything
else raises Unsupported, and the model then runs on ggml. No rule lets one token read another's
numbers, except attention and the recurrent layers, which know each token's slot.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from slotwise.kernels.cuda import values
from slotwise.kernels.cuda.attention import MOST_GROUP, MOST_WIDTH, Attention, Heads
from slotwise.kernels.cuda.builder import Builder, Cells, Inputs
from slotwise.kernels.cuda.matrices import TAKEN, Layout
from slotwise.kernels.cuda.memory import Buffer, Constant
from slotwise.kernels.cuda.program import Program, Weight
from slotwise.kernels.cuda.rope import POSITION, Rotation
from slotwise.kernels.cuda.values import Value, apply
from slotwise.kernels.graph import TOKENS, Node, Unsupported
from slotwise.models.header import Header
from slotwise.placement.sizing import round_up

_VIEWS = "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"
_PRODUCTS = "MUL_MAT", "MUL_MAT_ID"
# These become steps of their own, in the graph's order.
_STEPS = *_PRODUCTS, "SET_ROWS", "FLASH_ATTN_EXT", "SSM_CONV", "GATED_DELTA_NET"
_SILU = "{0} * tl.sigmoid({0})"
_GELU = "{0} * tl.sigmoid(1.5957691216 * {0} * (1 + 0.044715 * {0} * {0}))"
_FORMULAS = {
    "ADD": "{0} + {1}",
    "MUL": "{0} * {1}",
    "DIV": "{0} / {1}",
    "SILU": _SILU,
    "GELU": _GELU,
    "SIGMOID": "tl.sigmoid({0})",
    "TANH": "2 * tl.sigmoid(2 * {0}) - 1",
    "SOFTPLUS": "tl.where({0} > 20, {0}, tl.log(1 + tl.exp({0})))",
}
# The gated operations that a product can do itself, with its name for each and their formulas.
_GLUS = {"SWIGLU": ("silu", _SILU), "GEGLU": ("gelu", _GELU)}
# The families whose recurrent state is known to be just what our two kernels keep.
_RECURRENT = "qwen35", "qwen35moe"
_HIDDEN = "result_embd_pooled"
# A product's columns come in multiples of this.
_COLUMN_BLOCK = 16


class Facts(NamedTuple):
    """What the graph leaves to the host."""

    header: Header
    # The names of the model's tensors and of its adapter's.
    tensors: Collection[str]
    # By layer, for those that slide.
    windows: dict[int, int]


def translate(nodes: list[Node], facts: Facts, quantized_cells: bool) -> Program:
    return _Translator(nodes, facts, Builder(quantized_cells)).program()


class _Translator:
    def __init__(self, nodes: list[Node], facts: Facts, builder: Builder) -> None:
        self._nodes, self._facts, self._builder = nodes, facts, builder
        users = (each for node in nodes if node.op not in _VIEWS for each in node.sources if each)
        self._users = Counter(map(_viewed, users))
        self._values: dict[Node, Value] = {}
        self._inputs: dict[Node, Inputs] = {}
        self._routings: dict[Node, Buffer] = {}
        # By a layer's cache: what the graph stores in it, and by its cache of keys, our cells.
        self._cached: dict[Node, Value] = {}
        self._cells: dict[Node, tuple[Cells, Cells]] = {}
        self._rotations: dict[object, Rotation] = {}
        self._constants: dict[str, Constant] = {}
        # For each product, the GLU that it is fused with or the products that it is merged with.
        self._fused = {each: n for n in nodes if self._fuses(n) for each in n.sources[:2] if each}
        self._merged: defaultdict[object, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.op in _PRODUCTS and node not in self._fused:
                self._merged[_kind(node)].append(node)

    def program(self) -> Program:
        names = [node.name for node in self._nodes]
        if _HIDDEN not in names or names[-1] != "result_output":
            raise Unsupported("they do not know how its graph ends")
        end = names.index(_HIDDEN) + 1
        body, head = self._nodes[:end], self._nodes[end:]
        if not {each for node in head for each in node.sources}.isdisjoint(body[:-1]):
            raise Unsupported("its logits depend on more than its last norm")
        for node in self._nodes:
            if node.op in _STEPS:
                self._value(self._fused.get(node, node))
            if node is body[-1]:
                self._values[node] = self._builder.begin_head(self._value(node))
        return self._builder.finish(self._value(head[-1]))

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            value = self._translate(node)
            is_computed = node.op not in (*_VIEWS, *_STEPS, "NONE") and not value.buffer
            if self._users[node] > 1 and TOKENS in node.shape and is_computed:
                value = values.kept(value, self._builder.unit)
            self._values[node] = value
        return self._values[node]

    def _translate(self, node: Node) -> Value:
        if node.op in _VIEWS:
            return self._view(node)
        if node.op in _FORMULAS:
            return apply(_FORMULAS[node.op], *(self._value(each) for each in node.sources if each))
        match node.op:
            case "NONE":
                return self._leaf(node)
            case "MUL_MAT" | "MUL_MAT_ID":
                return self._merged_product(node)
            case "SWIGLU" | "GEGLU" | "SWIGLU_OAI":
                return self._glu(node)
            case "GET_ROWS":
                return self._get_rows(node)
            case "SET_ROWS":
                return self._set_rows(node)
            case "FLASH_ATTN_EXT":
                return self._attention(node)
            case "SSM_CONV" | "GATED_DELTA_NET" if self._facts.header.architecture in _RECURRENT:
                return self._convolution(node) if node.op == "SSM_CONV" else self._delta_rule(node)
        return self._row_function(node)

    def _row_function(self, node: Node) -> Value:
        _require(any(node.sources), node)
        source = self._value(node.source(0))
        match node.op:
            case "CONT" | "REPEAT":
                rows, width = _shape(node)
                _require(rows * width == source.rows * source.width, node)
                return values.view(source, rows, width, 0, (width, 1))
            case "SCALE":
                return apply("{{0}} * {} + {}".format(*node.unpack("2f")), source)
            case "CLAMP":
                low, high = (max(-3e38, min(3e38, bound)) for bound in node.unpack("2f"))
                return apply(f"tl.minimum(tl.maximum({{0}}, {low}), {high})", source)
            case "SUM_ROWS":
                return values.reduce("sum", source)
            case "RMS_NORM":
                squares = values.reduce("sum", apply("{0} * {0}", source))
                scale = apply(f"tl.rsqrt({{0}} / {source.width} + {node.unpack('f')[0]})", squares)
                return apply("{0} * {1}", source, scale)
            case "SOFT_MAX" if node.unpack("2f") == (1, 0) and not any(node.sources[1:]):
                weights = apply("tl.exp({0} - {1})", source, values.reduce("max", source))
                return apply("{0} / {1}", weights, values.reduce("sum", weights))
            case "ADD_ID":
                biases, ids = (self._value(node.source(index)) for index in (1, 2))
                return apply("{0} + {1}", source, values.take_rows(biases, ids))
            case "ROPE" if _is_input(node.source(1), "inp_pos"):
                # Other factors are chosen by the size of the pool.
                factors = node.sources[2] and node.source(2).name
                _require(factors in (None, "rope_freqs.weight"), node)
                if (key := (node.parameters, source.width, factors)) not in self._rotations:
                    self._rotations[key] = Rotation(node)
                return self._rotations[key](source)
        raise _unknown(node)

    def _leaf(self, node: Node) -> Value:
        architecture, metadata = self._facts.header.architecture, self._facts.header.metadata
        if _is_input(node, "inp_scale_rows") and architecture in ("gemma3", "gemma4"):
            scale = math.sqrt(int(metadata[f"{architecture}.embedding_length"]))
            return Value(1, 1, lambda *_: str(scale))
        if _is_input(node, "inp_attn_scale") and architecture == "mistral3":
            weight = metadata["mistral3.attention.temperature_scale"]
            trained = metadata["mistral3.context_length"]
            span = metadata.get("mistral3.rope.scaling.original_context_length", trained)
            formula = f"tl.log(({{0}}.to(tl.int32) // {span}).to(tl.float32) + 1) * {weight} + 1"
            return apply(formula, POSITION)
        return values.load(self._constant(node), *_shape(node))

    def _constant(self, node: Node) -> Constant:
        _require(node.op == "NONE" and node.name in self._facts.tensors, node)
        constant = Constant(math.prod(node.shape), lambda read: read(node.name))
        return self._constants.setdefault(node.name, constant)

    def _view(self, node: Node) -> Value:
        viewed, (rows, width) = _viewed(node), _shape(node)
        if viewed.op == "ARGSORT":
            descending, scores = viewed.unpack("i") == (1,), self._value(viewed.source(0))
            _require(descending and not node.offset and rows == scores.rows == 1, node)
            return values.kept(values.best_columns(scores, width), self._builder.unit, np.int32)
        source = self._value(viewed)
        # Floats and expert ids are both of four bytes.
        sizes = zip(node.shape[1:], node.strides[1:], strict=True)
        strides = {size: stride // 4 for size, stride in sizes}
        steps = strides[rows] if rows > 1 else width, node.strides[0] // 4 if width > 1 else 1
        last = node.offset // 4 + (rows - 1) * steps[0] + (width - 1) * steps[1]
        size = source.rows * source.width
        same_tokens = strides.get(TOKENS) == (size if _has_tokens(viewed) else None)
        _require(same_tokens and last < size and viewed.type == "F32", node)
        return values.view(source, rows, width, node.offset // 4, steps)

    def _get_rows(self, node: Node) -> Value:
        table, ids = node.source(0), node.source(1)
        if _is_input(ids, "out_ids"):
            return self._value(table)
        if _is_input(ids, "inp_tokens") or table.name == "per_layer_token_embd.weight":
            return self._builder.embeddings(self._weight([table]))
        _require(_viewed(ids).op == "ARGSORT", node)
        return values.take_rows(self._value(table), self._value(ids))

    def _fuses(self, node: Node) -> bool:
        gate, up = node.sources[:2]
        if node.op not in _GLUS or not gate or not up:
            return False
        alone = all(each.op in _PRODUCTS and self._users[each] == 1 for each in (gate, up))
        return alone and _kind(gate) == _kind(up)

    def _glu(self, node: Node) -> Value:
        if self._fuses(node):
            return self._product([node.source(0), node.source(1)], _GLUS[node.op][0])
        _require(bool(node.sources[1]), node)
        gate, up = (self._value(node.source(index)) for index in (0, 1))
        if node.op in _GLUS:
            return apply(_GLUS[node.op][1] + " * {1}", gate, up)
        *_, alpha, limit = node.unpack("2i2f")
        gate = apply(f"tl.minimum({{0}}, {limit})", gate)
        up = apply(f"tl.minimum(tl.maximum({{0}}, {-limit}), {limit}) + 1", up)
        return apply(f"{{0}} * tl.sigmoid({alpha} * {{0}}) * {{1}}", gate, up)

    def _merged_product(self, node: Node) -> Value:
        """Products of one input, such as the queries, keys and values, are one product."""
        nodes = self._merged[_kind(node)]
        whole, start = self._product(nodes, None), 0
        for each in nodes:
            width = each.shape[0]
            self._values[each] = values.view(whole, whole.rows, width, start, (whole.width, 1))
            start += width
        return self._values[node]

    def _product(self, nodes: list[Node], glu: str | None) -> Value:
        weight = self._weight([node.source(0) for node in nodes], glu)
        node, builder, routing, used = nodes[0], self._builder, None, 1
        # A hint says that the weights are not to be read as they stand.
        _require(all(not each.unpack("2i")[1] for each in nodes), node)
        if ids := node.sources[2]:
            _require(_viewed(ids).op == "ARGSORT", node)
            if ids not in self._routings:
                self._routings[ids] = builder.routing(self._value(ids), weight.layout.experts)
            routing, used = self._routings[ids], ids.shape[0]
        by_row = _shape(node.source(1))[0] > 1
        _require(bool(ids) or not (by_row or weight.layout.experts > 1), node)
        source = node.source(1) if by_row else _reshaped(node.source(1))
        if source not in self._inputs:
            value = self._value(source)
            if value.rows * value.width < weight.layout.columns:
                value = values.padded(value, weight.layout.columns)
            self._inputs[source] = builder.inputs(value, by_row)
        return builder.product(weight, self._inputs[source], routing, used)

    def _weight(self, tensors: list[Node], glu: str | None = None) -> Weight:
        for tensor in tensors:
            _require(tensor.op == "NONE" and tensor.name in self._facts.tensors, tensor)
        (columns, _, experts, _), format = tensors[0].shape, tensors[0].type
        if format not in TAKEN:
            raise Unsupported(f"they do not read {format} weights")
        # Only an adapter's matrices are padded.
        _require(not columns % _COLUMN_BLOCK or tensors[0].name.endswith(".lora_b"), tensors[0])
        rows = sum(tensor.shape[1] for tensor in tensors)
        layout = Layout(format, rows, round_up(columns, _COLUMN_BLOCK), experts, glu)
        return Weight(tuple(tensor.name for tensor in tensors), layout)

    def _set_rows(self, node: Node) -> Value:
        ids, cache = node.source(1), node.source(2)
        _require(_is_input(ids, "attn_inp_k_idxs", "attn_inp_v_idxs"), node)
        # The view that is stored has all heads in one row.
        value = self._value(node.source(0).source(0))
        _require(
            cache not in self._cached and _reshaped(node.source(0)) is not node.source(0), node
        )
        self._cached[cache] = value
        return value

    def _attention(self, node: Node) -> Value:
        query, key, value, mask = (node.source(index) for index in range(4))
        scale, slope, softcap = node.unpack("3f")
        keys, vals = (self._cached.get(_viewed(each)) for each in (key, value))
        heads = Heads(query.shape[2], key.shape[2], query.shape[0])
        if not keys or not vals or slope or not _is_input(mask, "attn_inp_kq_mask"):
            raise _unknown(node)
        plain = (keys.rows, keys.width) == (vals.rows, vals.width) == heads[1:]
        _require(not any(node.sources[5:]), node)
        _require(plain and query.op == "PERMUTE" and query.unpack("4i") == (0, 2, 1, 3), node)
        if heads.group > MOST_GROUP or heads.width > MOST_WIDTH or heads.width % _COLUMN_BLOCK:
            raise Unsupported(
                f"they lack attention for {heads.group} heads of {heads.width} a group"
            )
        layer = int(_viewed(key).name.removeprefix("cache_k_l"))
        scale *= 1 / softcap if softcap else math.log2(math.e)
        scaled = apply(f"{{0}} * {scale}", self._value(query.source(0)))
        sinks = self._constant(node.source(4)) if node.sources[4] else None
        attention = Attention(heads, self._facts.windows.get(layer, 0), softcap)
        # Later layers may read the cells of an earlier one.
        if (cache := _viewed(key)) not in self._cells:
            self._cells[cache] = self._builder.cells(keys, vals)
        return self._builder.attend(attention, scaled, *self._cells[cache], sinks)

    def _convolution(self, node: Node) -> Value:
        """Its input is the slot's last tokens, and then the batch's, with tokens innermost."""
        joined = node.source(0)
        _require(joined.op == "CONCAT" and joined.source(1).op == "TRANSPOSE", node)
        inputs = self._value(joined.source(1).source(0))
        return self._builder.convolve(inputs, self._constant(node.source(1)))

    def _delta_rule(self, node: Node) -> Value:
        query, key, value, gate, beta = (self._value(node.source(index)) for index in range(5))
        _require(gate.width == 1, node)
        return self._builder.delta_rule(query, key, value, gate, beta)


def _shape(node: Node) -> tuple[int, int]:
    """The rows and the columns that it has for each token."""
    width, *outer = node.shape
    sizes = [size for size in outer if size > 1]
    if sizes[-1:] == [TOKENS]:
        sizes.pop()
    _require(len(sizes) <= 1 and TOKENS not in (width, *sizes), node)
    return math.prod(sizes), width


def _has_tokens(node: Node) -> bool:
    """The delta rule's result has the new state after the tokens' rows."""
    return TOKENS in node.shape or node.op == "GATED_DELTA_NET"


def _viewed(node: Node) -> Node:
    while node.op in _VIEWS:
        node = node.source(0)
    return node


def _reshaped(node: Node) -> Node:
    """The node that has the same numbers in the same order, in the shape they were computed in."""
    while node.op in ("RESHAPE", "VIEW") and _has_tokens(source := node.source(0)):
        if math.prod(source.shape) != math.prod(node.shape):
            break
        node = source
    return node


def _kind(product: Node) -> object:
    """Equal for products that can be computed as one."""
    weights = product.source(0)
    return _reshaped(product.source(1)), product.sources[2], weights.type, weights.shape[2]


def _is_input(node: Node, *names: str) -> bool:
    return node.is_input and node.name in names


def _require(known: bool, node: Node) -> None:
    if not known:
        raise _unknown(node)


def _unknown(node: Node) -> Unsupported:
    what = f"tensor {node.name}" if node.op == "NONE" else f"{node.op} operation"
    return Unsupported(f"they do not know its {what}")
