// The inputs and outputs of a graph or plan, and how a call's tensors are checked against them.
#pragma once

#include <string>
#include <vector>

#include "runtime/tensor.h"

namespace detfuse {

struct Type {
  DType dtype = DType::kF32;
  Shape shape;  // Logical: NCHW for a map, whatever the layout.
  Layout layout = Layout::kRowMajor;

  int rank() const { return shape.size(); }
  bool operator==(const Type&) const = default;
};

/// `f16[n,64,h,w] channels_last`.
std::string ToString(const Type& type);

/// An input or output. Its layout is the one that runs fastest; any strides are accepted.
/// Each extent of an input is a constant or a bare symbol.
struct Port {
  std::string name;
  Type type;
};

/// A symbol whose value only the data can tell, such as the number of boxes that NMS keeps.
struct Count {
  std::string symbol;
  Dim bound;                                 // The most that it can be. It may hold earlier counts.
  std::vector<Condition> requirements = {};  // Those that can be checked once it is known.

  /// Binds it, and checks them.
  Status Learn(int64_t value, Bindings& bindings) const;
};

/// What each count can be, given as much as `bindings` and `open` tell.
Intervals RangesOf(const std::vector<Count>& counts, const Bindings& bindings, Intervals open = {});

/// Puts `given` in the order of `ports`. A missing or unknown name is an error.
StatusOr<std::vector<Tensor>> OrderInputs(const std::vector<Port>& ports,
                                          const NamedTensors& given);

/// Checks the types and shapes of a call's inputs, and reads the symbols' values from them.
/// A requirement that an unbound symbol equal something defines that symbol.
StatusOr<Bindings> BindShapes(const std::vector<Port>& ports, const std::vector<Tensor>& inputs,
                              const std::vector<Condition>& requirements = {});

/// The error for a name that none of `ports` has.
Status UnknownInput(const std::vector<Port>& ports, const std::string& name);

}  // namespace detfuse
