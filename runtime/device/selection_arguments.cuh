// The arguments of the selection kernels, which are the same on both back ends. `Tensor<rank>` is
// an address, a type and strides.
#pragma once

namespace selection {

using Word = long long;
constexpr int kAxes = 8;  // Those that a tensor lacks have an extent of 1.

// For `arg_max` and `top_k`. Axis 0 is the one that they search, and the others follow from the
// fastest on.
template <template <int> class Tensor>
struct RowArguments {
  Tensor<kAxes> x, out;
  Word extent[kAxes], rows;
  Word count, largest, last, skips_nan;
};

// The elements are cut into parts. One launch counts each part, and a second writes it.
template <template <int> class Tensor>
struct NonZeroArguments {
  Tensor<kAxes> x;  // With its last axis first.
  Tensor<2> out;
  Word extent[kAxes], rank, elements, parts;
  Word part_counts, total;  // Addresses of 64-bit integers.
};

// A list is one class of one image. One launch chooses from each list, and a second packs the rows.
template <template <int> class Tensor>
struct NmsArguments {
  Tensor<3> boxes, scores;
  Tensor<1> iou, threshold, most;  // Scalars. One that is left out has the address 0.
  Tensor<2> out;
  Word lists, classes, length, room, format;
  Word kept, kept_counts;  // Addresses of 32-bit integers: `room` and one for each list.
  Word total;
};

}  // namespace selection
