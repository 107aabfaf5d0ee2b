// Writes extents of a whole graph in the symbols of a piece that is cut out of it.
#pragma once

#include "ir/graph.h"

namespace detfuse {

class ExtentTranslator {
 public:
  /// What the whole graph calls `outer`, the piece calls `inner`. The first such name stays.
  void Learn(const Dim& outer, const Dim& inner);
  /// Shapes of different ranks tell nothing.
  void Learn(const Shape& outer, const Shape& inner);
  /// None unless it is a known extent plus a number.
  std::optional<Dim> Find(const Dim& outer) const;
  /// None if it does not plainly follow from what was learned.
  std::optional<Dim> Translate(const Dim& outer) const;
  std::optional<Shape> Translate(const Shape& outer) const;

 private:
  std::optional<Dim> OfSum(const Dim& outer, int& budget) const;
  std::optional<Dim> OfFactor(Dim::Factor factor, int& budget) const;

  absl::flat_hash_map<std::string, Dim> known_;  // By the outer extent's text.
  std::vector<std::pair<Dim, Dim>> pairs_;       // The same, less the outer one's constant term.
};

/// An identifier like `hint` that is not in `taken`, to which it is added.
std::string FreshSymbol(std::string hint, std::set<std::string>& taken);

}  // namespace detfuse
