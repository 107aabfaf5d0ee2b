#include "codegen/counts.h"

#include "absl/container/flat_hash_map.h"
#include "ops/embedded.h"

namespace detfuse {
namespace {

constexpr char kEntry[] = "counts";

// Prints expressions, each once. What holds no count is an argument.
class Printer {
 public:
  explicit Printer(const std::vector<Count>& counts) {
    for (const Count& count : counts) positions_.emplace(count.symbol, positions_.size());
    // The counts lie side by side.
    arguments = {Dim::Symbol(symbols::kTable), Dim::Symbol(symbols::AddressOf(counts[0].symbol))};
  }

  std::string Print(const Dim& dim) {
    if (dim.constant()) return Cat(dim, "LL");
    if (const auto found = names_.find(Cat(dim)); found != names_.end()) return found->second;
    const auto is_count = [&](const std::string& symbol) { return positions_.contains(symbol); };
    if (std::ranges::none_of(SymbolsOf({dim}), is_count)) {
      arguments.push_back(dim);
      return names_[Cat(dim)] = Cat("a.v[", arguments.size() - 1, "]");
    }
    std::string sum = Cat(dim.constant_term(), "LL");
    for (const auto& [coefficient, factors] : dim.terms()) {
      std::string term = Cat(coefficient, "LL");
      for (const Dim::Factor& factor : factors) {
        const Dim alone = Dim::FromTerms(0, {{1, {factor}}});
        const std::string value = alone == dim ? PrintFactor(factor) : Print(alone);
        term = term == "1LL" ? value : Cat("Product(", term, ", ", value, ")");
      }
      sum = sum == "0LL" ? term : Cat("Sum(", sum, ", ", term, ")");
    }
    const std::string name = Cat("v", names_.size());
    body += Cat("  const Number ", name, " = ", sum, ";\n");
    return names_[Cat(dim)] = name;
  }

  void Require(const Condition& condition) {
    using enum Condition::Relation;
    const std::string a = Print(condition.value), b = Print(condition.bound);
    const Condition::Relation relation = condition.relation;
    body += Cat("  sound &= ", a,
                relation == kAtMost         ? Cat(" <= ", b)
                : relation == kAtLeast      ? Cat(" >= ", b)
                : relation == kMultipleOf   ? Cat(" % ", b, " == 0")
                : relation == kBroadcastsTo ? Cat(" == 1 || ", a, " == ", b)
                                            : Cat(" == ", b),
                ";\n");
  }

  Shape arguments;
  std::string body;

 private:
  std::string PrintFactor(const Dim::Factor& factor) {
    if (factor.arguments.empty()) return Cat("count[", positions_.at(factor.symbol), "]");
    const std::string a = Print(factor.arguments[0]), b = Print(factor.arguments.back());
    return Cat("Apply(Function(", factor.function, "), ", a, ", ", b, ")");
  }

  absl::flat_hash_map<std::string, size_t> positions_;
  absl::flat_hash_map<std::string, std::string> names_;
};

// Gives the entry two more arguments, and first has it run `statements` on its row.
void ReadRowFirst(Kernel& kernel, const std::string& statements) {
  std::string& source = kernel.module.source;
  const std::string opening = Cat(" ", kernel.launch.entry, "(const Arguments a");
  const size_t entry = source.rfind(opening);
  source.insert(source.find('{', entry) + 1,
                Cat("\n  Arguments a = counted.given;\n  if (counted.table) {\n",
                    "    const i64* row = counted.table + counted.row;\n",
                    "    if (blockIdx.x >= row[0]) return;\n", statements, "  }"));
  source.replace(entry, opening.size(), Cat(" ", kernel.launch.entry, "(const Counted counted"));
  source.insert(source.rfind("extern \"C\"", entry),
                "struct Counted {\n  Arguments given;\n  const i64* table;\n  i64 row;\n};\n\n");
  kernel.module = {kernel.launch.entry, std::move(source)};
}

}  // namespace

void CountTable::StartStep(const Dim& elements, size_t known) {
  elements_ = elements;
  known_ = known;
}

bool CountTable::HoldsCount(const Shape& dims) const {
  const std::set<std::string> symbols = SymbolsOf(dims);
  return std::ranges::any_of(counts_,
                             [&](const Count& count) { return symbols.contains(count.symbol); });
}

Dim CountTable::CountedPart(const Dim& dim) const {
  Dim::Terms terms = dim.terms();
  std::erase_if(terms, [&](const auto& term) { return !HoldsCount({Dim::FromTerms(0, {term})}); });
  return Dim::FromTerms(0, terms);
}

void CountTable::Serve(Kernel& kernel) {
  Launch& launch = kernel.launch;
  if (known_ == 0 || !(HoldsCount({launch.blocks}) || HoldsCount(launch.arguments))) return;
  // The host encodes a descriptor, so it can only have more images than are used.
  for (const TmaDescriptor& descriptor : launch.descriptors) {
    const Region& tensor = descriptor.tensor;
    for (const Shape& dims : {Shape(tensor.shape.begin(), tensor.shape.end() - 1), tensor.strides,
                              Shape{tensor.address()}, descriptor.lower, descriptor.upper}) {
      for (const std::string& symbol : SymbolsOf(dims)) {
        if (!Contains(counts_, symbol, &Count::symbol)) continue;
        kernel.guard.push_back(
            {"a count in a TMA descriptor", Dim::Symbol(symbol), Condition::Relation::kEquals, 0});
      }
    }
  }
  const Dim table = Dim::Symbol(symbols::kTable);
  Shape values = {launch.blocks * Min(elements_, 1)};
  std::string statements;
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    const Dim part = CountedPart(launch.arguments[i]);
    if (part == 0) continue;
    launch.arguments[i] = launch.arguments[i] - part * Min(table, 1);
    statements += Cat("    reinterpret_cast<i64*>(&a)[", i, "] += row[", values.size(), "];\n");
    values.push_back(part);
  }
  std::vector<Row>& rows = rows_[known_];
  auto row = std::ranges::find(rows, values, &Row::values);
  if (row == rows.end()) {
    row = rows.insert(row, {words_, values});
    words_ += std::ssize(values);
  }
  launch.arguments.insert(launch.arguments.end(), {table, row->offset});
  ReadRowFirst(kernel, statements);
}

std::map<size_t, Kernel> CountTable::Writers() const {
  std::map<size_t, Kernel> kernels;
  size_t checked = 0;
  for (const auto& [known, rows] : rows_) {
    Printer printer(counts_);
    printer.body = Cat("  bool sound = ", checked == 0 ? "true" : "table[0]", ";\n");
    for (; checked < known; ++checked) {
      for (const Condition& requirement : counts_[checked].requirements)
        printer.Require(requirement);
    }
    std::string stores = "  table[0] = sound;\n";
    for (const auto& [offset, values] : rows) {
      for (size_t i = 0; i < values.size(); ++i)
        stores += Cat("  table[", offset + i, "] = ", i == 0 ? "sound * " : "",
                      printer.Print(values[i]), ";\n");
    }
    const std::string source =
        Cat("#include \"codegen/cuda/device/saturating.cuh\"\n\nusing namespace dim;\n\n",
            "struct Arguments {\n  Number v[", printer.arguments.size(), "];\n};\n\n",
            "extern \"C\" __global__ void ", kEntry, "(const Arguments a) {\n",
            "  Number* table = reinterpret_cast<Number*>(a.v[0]);\n",
            "  const Number* count = reinterpret_cast<const Number*>(a.v[1]);\n", printer.body,
            stores, "}\n");
    kernels[known - 1] = {
        {kEntry, InlineIncludes(source, EmbeddedFiles())},
        {.entry = kEntry, .blocks = 1, .threads = 1, .arguments = printer.arguments}};
  }
  return kernels;
}

}  // namespace detfuse
