// Extents as straight-line arithmetic on an array of integers, which looks up no name.
#pragma once

#include <unordered_map>

#include "runtime/tensor.h"

namespace detfuse {

/// Symbols become known in rounds, and each operation is done in the first round that it can be.
/// Equal parts of the expressions are computed once.
class DimProgram {
 public:
  using Cell = int;  // A position in the array.

  /// A symbol that is not declared before its first use is of round 0.
  Cell Symbol(const std::string& name, int round = 0);
  Cell Add(const Dim& dim);
  /// The first of consecutive cells.
  Cell AddList(const Shape& dims);

  /// The array, with the symbols that `bindings` has.
  Ints Start(const Bindings& bindings) const;
  /// The earlier rounds must have run since their symbols were last set, and this one's be set.
  void Run(int round, Ints& cells) const;

 private:
  static constexpr int kAdd = -1, kMultiply = -2;  // Beside each `dim::Function`.
  struct Operation {
    int function;
    Cell a, b, to;
  };

  Cell NewCell(int round, int64_t value = 0);
  Cell Constant(int64_t value);
  Cell Apply(int function, Cell a, Cell b);

  Ints initial_;
  std::vector<int> round_of_;
  std::vector<std::vector<Operation>> rounds_;
  std::unordered_map<std::string, Cell> symbols_;
  std::unordered_map<int64_t, Cell> constants_;
  std::map<std::tuple<int, Cell, Cell>, Cell> results_;
};

}  // namespace detfuse
