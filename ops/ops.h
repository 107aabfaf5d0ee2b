// The table of ops. Each is defined once, in the file of its family.
#pragma once

#include "ir/graph.h"
#include "ops/handles.h"

namespace detfuse {

const OpTable& Ops();

inline const OpDef& Op(OpId id) { return Ops().find(id.name)->second; }

std::vector<OpDef> PointwiseOps();
std::vector<OpDef> ActivationOps();
std::vector<OpDef> ViewOps();
std::vector<OpDef> SamplerOps();
std::vector<OpDef> ConvOps();
std::vector<OpDef> PoolOps();
std::vector<OpDef> MatMulOps();
std::vector<OpDef> ReductionOps();
std::vector<OpDef> RoiOps();
std::vector<OpDef> SelectionOps();
std::vector<OpDef> IndexOps();
std::vector<OpDef> MaskOps();

/// Whether a type is one of those that a quantiser's steps are stored in.
inline bool IsByte(DType type) { return type == DType::kI8 || type == DType::kU8; }

/// The most products in a sum of an `integer_conv`. Each factor is within 255 of 0.
inline constexpr int64_t kMaxIntegerDepth = INT32_MAX / (255 * 255);

/// Whether a pointwise node computes in fp32 rather than in integers.
bool ComputesInFloat(const Node& node);

/// Whether an operand of a pointwise node is a vector along axis 1. Scalars follow the vectors.
inline bool IsPerChannel(const Node& node, size_t operand) {
  return operand >= 1 && operand <= node.op->per_channel.size();
}

/// The axis of a pointwise node's result that axis 0 of one of its operands runs along.
int FirstAxis(const Node& node, int operand);

/// For shape rules: `operand`, called `role` in the message, must be a float tensor of this rank.
Status CheckFloat(const Node& operand, std::string_view role, int rank);

/// For shape rules: `axis` must be one of the axes of `type`.
Status CheckAxis(const Type& type, int64_t axis);

/// For shape rules: no extent may be negative.
void RequireExtents(const Shape& shape, Decision& valid);

/// For shape rules: each extent of `shape`, which is that of `role`, must be so related to its
/// counterpart among the last axes of `bounds`.
void RequireEach(const Shape& shape, std::string_view role, Condition::Relation relation,
                 const Shape& bounds, Decision& valid);

/// For shape rules: the shape that `shapes` broadcast to, as in NumPy.
Shape BroadcastShapes(const std::vector<Shape>& shapes, Decision& valid);

/// For shape rules: a list attribute must have `count` entries from `least` to `kMaxExtent`.
Status CheckList(const Node& node, AttributeId<Ints> list, size_t count, int64_t least);

/// For an op that takes a statistic of each row: how many neighbouring indices along each axis
/// share a row. That is 1, all, or a group of channels.
Shape RowExtents(const Node& node);

}  // namespace detfuse
