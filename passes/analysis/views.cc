#include "passes/analysis/views.h"

#include <bit>
#include <ranges>

#include "ops/view_builder.h"
#include "passes/analysis/target.h"

namespace detfuse {
namespace {

// The extents in memory. No kernel reads or writes the padding.
Shape Padded(const Type& type) {
  Shape shape = type.shape;
  if (type.layout == Layout::kRowMajor) return shape;
  Dim& extent = shape[InnermostAxis(type.layout, type.rank())];
  const int64_t widest = 16 / SizeOf(type.dtype), narrowest = std::max<int64_t>(widest / 4, 1);
  const int64_t fitting = std::bit_ceil<uint64_t>(extent.constant().value_or(widest));
  extent = RoundUp(extent, std::clamp(fitting, narrowest, widest));
  return shape;
}

View OwnedView(const Type& type, const Dim& base, std::string label) {
  const Indexing dense{0, DenseStrides(Padded(type), type.layout)};
  return {dense, std::move(label), type.dtype, type.shape, base, dense};
}

Dim BytesOf(const Type& type) { return Product(Padded(type)) * SizeOf(type.dtype); }

View BoundaryView(const Type& type, const std::string& symbol, std::string label) {
  View view{{},         std::move(label),    type.dtype,
            type.shape, Dim::Symbol(symbol), {0, DenseStrides(type.shape, type.layout)},
            true};
  for (int axis = 0; axis < type.rank(); ++axis) {
    view.strides.push_back(Dim::Symbol(symbols::Stride(symbol, axis)));
  }
  return view;
}

// Axis i of the result is axis `perm[i]` of `view`; with `inverse`, the other way about.
View Permute(const View& view, const Ints& perm, bool inverse) {
  View result = view;
  for (size_t i = 0; i < perm.size(); ++i) {
    const size_t to = inverse ? perm[i] : i, from = inverse ? i : perm[i];
    result.shape[to] = view.shape[from];
    result.strides[to] = view.strides[from];
    result.defaults.strides[to] = view.defaults.strides[from];
  }
  return result;
}

// `shape` may only split the view's axes.
View Split(const View& view, const Shape& shape) {
  View result = view;
  result.shape = shape;
  result.strides = result.defaults.strides = Shape(shape.size());
  for (const auto& [from, to] : MatchAxes(view.shape, shape)) {
    Dim inner = 1;
    for (auto axis = to.rbegin(); axis != to.rend() && !from.empty(); ++axis) {
      result.strides[*axis] = view.strides[from[0]] * inner;
      result.defaults.strides[*axis] = view.defaults.strides[from[0]] * inner;
      inner = inner * shape[*axis];
    }
  }
  return result;
}

View Slice(View view, int axis, const Dim& start, const Dim& count, int64_t step) {
  view.shape[axis] = count;
  for (Indexing* each : view.indexings()) {
    each->offset = each->offset + start * each->strides[axis];
    each->strides[axis] = each->strides[axis] * step;
  }
  return view;
}

// The view of a view op that its operand does not alias, from its operand's.
View Derive(const Node& node, const View& view) {
  const Shape& shape = node.type.shape;
  if (node.is(op::kTranspose)) return Permute(view, node.get(attr::kPerm), false);
  if (node.is(op::kReshape)) return Split(view, shape);
  if (node.is(op::kExpand)) return Broadcast(view, shape, shape.size() - view.shape.size());
  return Slice(view, node.get(attr::kAxis), node.get(attr::kStart), node.get(attr::kCount),
               node.get(attr::kStep));
}

// A reshape that both merges and splits can only be row-major.
Type StoredType(const Node& node) {
  return IsAliased(node) && !IsInvertible(node) ? Type{node.type.dtype, node.type.shape}
                                                : node.type;
}

Status Claim(Storage& storage, const Node& value, const View& view) {
  if ((value.computed() || IsInvertible(value)) && value.type.dtype == view.dtype &&
      storage.views.try_emplace(&value, view).second) {
    return {};
  }
  return InvalidArgumentError(value, " cannot be written in place to ", view.label,
                              "; it needs a copy, which the layout pass inserts");
}

// Outputs, concats and reshapes hand their memory to the values that fill them.
Status PlaceClaimed(const Graph& graph, Storage& storage) {
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const auto& [name, value] = graph.outputs[i];
    RETURN_IF_ERROR(
        Claim(storage, *value,
              BoundaryView(value->type, symbols::Output(i), Cat("output ", Quoted(name)))));
  }
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (IsAliased(node) && !storage.views.contains(&node))
      storage.views[&node] = storage.AddBuffer(StoredType(node), Cat(node));
    if (!node.is(OpKind::kView) || !storage.views.contains(&node)) continue;
    const View whole = storage.views.at(&node);
    Dim start = 0;
    for (const Node* operand : node.operands) {
      const Shape& shape = operand->type.shape;
      View view = whole;
      if (node.is(op::kConcat)) {
        const int axis = node.get(attr::kAxis);
        view = Slice(whole, axis, std::exchange(start, start + shape[axis]), shape[axis], 1);
      } else if (IsInvertible(node)) {
        view = node.is(op::kReshape) ? Split(whole, shape)
                                     : Permute(whole, node.get(attr::kPerm), true);
      } else {
        for (Indexing* each : view.indexings()) *each = {0, DenseStrides(shape, Layout::kRowMajor)};
      }
      view.shape = shape;
      RETURN_IF_ERROR(Claim(storage, *operand, view));
    }
  }
  return {};
}

}  // namespace

View Broadcast(const View& view, const Shape& shape, int first_axis) {
  View result = view;
  result.shape = shape;
  result.strides = result.defaults.strides = Shape(shape.size());
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const Dim& extent = view.shape[axis];
    const size_t to = first_axis + axis;
    if (extent == 1) continue;
    // Only a call can tell whether a symbol is 1, and its stride therefore 0.
    const bool may_spread = !extent.constant() && extent != shape[to];
    result.strides[to] = view.strides[axis] * (may_spread ? Min(extent - 1, 1) : 1);
    result.defaults.strides[to] = view.defaults.strides[axis];
  }
  return result;
}

bool IsAliased(const Node& node) {
  return node.is(op::kConcat) ||
         (node.is(op::kReshape) && !OnlySplits(node.data().type.shape, node.type.shape));
}

bool IsInvertible(const Node& node) {
  return node.is(op::kConcat, op::kTranspose) ||
         (node.is(op::kReshape) && OnlySplits(node.type.shape, node.data().type.shape));
}

View DefaultView(const Node& value) {
  Nodes chain = {&value};
  while (chain.back()->is(OpKind::kView) && !IsAliased(*chain.back()))
    chain.push_back(&chain.back()->data());
  View view = OwnedView(StoredType(*chain.back()), 0, Cat(value));
  if (const Type& type = chain.back()->type; chain.back()->is(OpKind::kInput))
    view.strides = view.defaults.strides = DenseStrides(type.shape, type.layout);
  for (auto node = chain.rbegin() + 1; node != chain.rend(); ++node) view = Derive(**node, view);
  return view;
}

View Storage::AddBuffer(const Type& type, std::string label) {
  View view = OwnedView(type, Dim::Symbol(symbols::Buffer(buffer_bytes.size())), std::move(label));
  view.buffer = buffer_bytes.size();
  buffer_bytes.push_back(BytesOf(type));
  return view;
}

StatusOr<Storage> AssignStorage(const Graph& graph, const Target& target) {
  Storage storage;
  RETURN_IF_ERROR(PlaceClaimed(graph, storage));
  NodeMap<int> filter_multiples;
  for (const Output& output : graph.outputs) ++storage.reads[output.value];
  for (const Node& node : graph.nodes) {
    if (node.computed() && !node.stage)
      return InvalidArgumentError(node, " is in no group; run the fuse pass");
    const Node* packed = nullptr;
    if (node.has(kConvolves)) {
      const Family& family = target.FamilyOf(node);
      const Node* filter = node.operands[1];
      filter_multiples[filter] = std::max(filter_multiples[filter], family.filter_multiple);
      if (family.has(kPacksFilter) && filter->is(OpKind::kConstant) &&
          std::ranges::count(node.operands, filter) == 1)
        packed = filter;
    }
    for (const Node* operand : node.operands) {
      if (!node.stage || (operand->stage != node.stage && operand != packed))
        ++storage.reads[operand];
    }
  }
  int inputs = 0;
  for (const Node& node : graph.nodes) {
    if (storage.views.contains(&node)) continue;
    if (node.is(OpKind::kInput)) {
      storage.views[&node] = BoundaryView(node.type, symbols::Input(inputs++), Cat(node));
    } else if (node.is(OpKind::kConstant)) {
      const Dim base = Dim::Symbol(symbols::kConstants) + storage.constant_bytes;
      storage.views[&node] = OwnedView(node.type, base, Cat(node));
      if (!storage.reads.contains(&node)) continue;
      storage.constants.push_back(&node);
      Type room = node.type;
      if (filter_multiples.contains(&node))
        room.shape[0] = RoundUp(room.shape[0], filter_multiples[&node]);
      storage.constant_bytes += RoundUp(BytesOf(room), kBufferAlignment).Evaluate({});
    } else if (node.is(OpKind::kView)) {
      storage.views.emplace(&node, Derive(node, storage.views.at(node.operands[0])));
    } else if (storage.reads.contains(&node) || node.counts()) {
      storage.views[&node] = storage.AddBuffer(node.type, Cat("the result of ", node));
    }
  }
  return storage;
}

}  // namespace detfuse
