#include "runtime/cpu/dim_program.h"

namespace detfuse {

using Cell = DimProgram::Cell;

Cell DimProgram::NewCell(int round, int64_t value) {
  if (round >= std::ssize(rounds_)) rounds_.resize(round + 1);
  initial_.push_back(value);
  round_of_.push_back(round);
  return initial_.size() - 1;
}

Cell DimProgram::Symbol(const std::string& name, int round) {
  const auto [entry, fresh] = symbols_.try_emplace(name);
  return fresh ? entry->second = NewCell(round) : entry->second;
}

Cell DimProgram::Constant(int64_t value) {
  const auto [entry, fresh] = constants_.try_emplace(value);
  return fresh ? entry->second = NewCell(0, value) : entry->second;
}

Cell DimProgram::Apply(int function, Cell a, Cell b) {
  const auto [entry, fresh] = results_.try_emplace({function, a, b});
  if (!fresh) return entry->second;
  const int round = std::max(round_of_[a], round_of_[b]);
  entry->second = NewCell(round);
  rounds_[round].push_back({function, a, b, entry->second});
  return entry->second;
}

// In the order of `Dim::Evaluate`, so that an overflow ends the same way.
Cell DimProgram::Add(const Dim& dim) {
  std::optional<Cell> sum;
  if (dim.constant() || dim.constant_term() != 0) sum = Constant(dim.constant_term());
  for (const auto& [coefficient, factors] : dim.terms()) {
    std::optional<Cell> product;
    if (coefficient != 1) product = Constant(coefficient);
    for (const auto& [function, symbol, arguments] : factors) {
      const std::vector<Cell> operands = ListOf(arguments, [&](const Dim& it) { return Add(it); });
      const Cell factor =
          operands.empty() ? Symbol(symbol) : Apply(function, operands.front(), operands.back());
      product = product ? Apply(kMultiply, *product, factor) : factor;
    }
    sum = sum ? Apply(kAdd, *sum, *product) : *product;
  }
  return *sum;
}

Cell DimProgram::AddList(const Shape& dims) {
  const Cell zero = Constant(0), first = initial_.size();
  for (const Dim& dim : dims) NewCell(0, dim.constant_term());
  for (int i = 0; i < std::ssize(dims); ++i) {
    if (dims[i].constant()) continue;
    const Cell value = Add(dims[i]);
    rounds_[round_of_[value]].push_back({kAdd, value, zero, first + i});
  }
  return first;
}

Ints DimProgram::Start(const Bindings& bindings) const {
  Ints cells = initial_;
  for (const auto& [name, value] : bindings) {
    if (const auto symbol = symbols_.find(name); symbol != symbols_.end())
      cells[symbol->second] = value;
  }
  return cells;
}

void DimProgram::Run(int round, Ints& cells) const {
  if (round >= std::ssize(rounds_)) return;
  for (const auto& [function, a, b, to] : rounds_[round]) {
    cells[to] = function == kAdd ? SaturatingAdd(cells[a], cells[b])
                : function == kMultiply
                    ? SaturatingMul(cells[a], cells[b])
                    : dim::Apply(static_cast<dim::Function>(function), cells[a], cells[b]);
  }
}

}  // namespace detfuse
