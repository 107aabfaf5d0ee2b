#include "runtime/plan_codec.h"

#include <stdexcept>

#include "runtime/artifact.h"

namespace detfuse {
namespace {

// From version 4 on, so many zeros stand before and after weights, at this offset in the file.
size_t PaddingAt(size_t offset) { return -offset % kBufferAlignment; }

// Each type lists its fields once, for the writer and the reader alike.
void Fields(auto& a, Type& x) { a(x.dtype, x.shape, x.layout); }
void Fields(auto& a, Port& x) { a(x.name, x.type); }
void Fields(auto& a, Condition& x) { a(x.subject, x.value, x.relation, x.bound); }
void Fields(auto& a, Count& x) { a(x.symbol, x.bound, x.requirements); }
void Fields(auto& a, Dim::Factor& x) { a(x.function, x.symbol, x.arguments); }
void Fields(auto& a, Region& x) { a(x.dtype, x.base, x.offset, x.shape, x.strides); }
void Fields(auto& a, TmaDescriptor& x) { a(x.tensor, x.box, x.steps, x.lower, x.upper); }
void Fields(auto& a, Module& x) {
  std::string unused;  // A CPU has no use for its assembly.
  a(x.name, a.on_cpu ? unused : x.assembly, x.binary);
}
void Fields(auto& a, Buffer& x) { a(x.bytes, x.slot, x.scratch); }
void Fields(auto& a, Reason& x) { a(x.rule, x.ops, x.nodes, x.reason); }
template <class First, class Second>
void Fields(auto& a, std::pair<First, Second>& x) {
  a(x.first, x.second);
}
void Fields(auto& a, Launch& x) {
  a(x.module, x.entry, x.blocks, x.threads, x.shared_bytes, x.arguments, x.descriptors);
  if (a.version >= 3) {
    a(x.work.tiles, x.work.steps, x.work.most_splits);
  } else if (!x.descriptors.empty()) {  // Hopper's conv had a block for each tile, up to a wave.
    x.work.tiles = x.blocks.Substitute({{symbols::kMultiprocessors, kMaxExtent}});
  }
  if (a.on_cpu) a(x.scratch_bytes);
}
void Fields(auto& a, Variant& x) {
  a(x.description, x.guard, x.launches, x.scratch, x.candidate, x.unproven);
}
void Fields(auto& a, Step& x) {
  a(x.name, x.kind, x.ops, x.sources, x.load_lanes, x.epilogue_lanes, x.elements, x.after,
    x.variants, x.shape, x.reads, x.writes);
  if (a.version >= 2) a(x.count);
}
void Fields(auto& a, Plan& x) {
  a(x.arch);
  a.on_cpu = x.on_cpu();
  if (a.on_cpu) a(x.isa);
  a(x.specific, x.compiler_version, x.inputs, x.outputs, x.model_inputs, x.model_outputs,
    x.typical_sizes, x.requirements, x.buffers, x.modules, x.steps, x.counts_invalid_boxes,
    x.refusals);
  if (a.version >= 2) a(x.counts, x.table_words, x.checks_indices);
  if (a.version >= 3) a(x.tickets);
  a.Weights(x);
}

template <class T>
concept Scalar = std::is_integral_v<T> || std::is_enum_v<T>;

// Strings and expressions are numbered as they first appear, and are written out only then.
class Writer {
 public:
  explicit Writer(std::string& file) : bytes_(file) {}

  void operator()(auto&... values) { (Put(values), ...); }
  void Weights(const Plan& plan) {
    const std::string_view weights(reinterpret_cast<const char*>(plan.constants.get()),
                                   plan.constant_bytes);
    const size_t index = std::ranges::find(weights_, weights) - weights_.begin();
    Put(index);
    if (index < weights_.size()) return;
    weights_.push_back(weights);
    Put(weights.size());
    bytes_.reserve(bytes_.size() + weights.size() + size_t{2} * kBufferAlignment);
    bytes_.append(PaddingAt(bytes_.size()), '\0').append(weights);
    bytes_.append(PaddingAt(bytes_.size()), '\0');
  }

  const uint64_t version = kArtifactVersion;
  bool on_cpu = false;

 private:
  template <Scalar T>
  void Put(const T& value) {
    const auto number = static_cast<int64_t>(value);
    uint64_t bits = static_cast<uint64_t>(number) << 1 ^ number >> 63;
    for (; bits >= 0x80; bits >>= 7) bytes_ += static_cast<char>(bits | 0x80);
    bytes_ += static_cast<char>(bits);
  }
  void Put(std::string& text) {
    const auto [entry, fresh] = texts_.try_emplace(text, texts_.size());
    Put(entry->second);
    if (!fresh) return;
    Put(text.size());
    bytes_ += text;
  }
  void Put(Dim& dim) {
    const auto [entry, fresh] = dims_.try_emplace(ToString(dim), dims_.size());
    Put(entry->second);
    if (!fresh) return;
    Put(dim.constant_term());
    Dim::Terms terms = dim.terms();
    Put(terms);
  }
  template <class T>
  void Put(std::vector<T>& list) {
    Put(list.size());
    for (T& item : list) Put(item);
  }
  template <class T>
    requires(!Scalar<T>)
  void Put(T& record) {
    Fields(*this, record);
  }

  std::string& bytes_;
  std::unordered_map<std::string, size_t> texts_, dims_;
  std::vector<std::string_view> weights_;
};

void Require(bool holds) {
  if (!holds) throw std::range_error("malformed");
}

class Reader {
 public:
  Reader(std::string_view file, size_t start, uint64_t version, std::shared_ptr<const void> owner)
      : version(version), file_(file.data()), rest_(file.substr(start)), owner_(std::move(owner)) {}

  const uint64_t version;
  bool on_cpu = false;

  void operator()(auto&... values) { (Get(values), ...); }
  void Weights(Plan& plan) {
    constexpr uintptr_t kLine = 64;  // As `AllocateHost` aligns.
    const std::string_view bytes = version >= 4 ? GetBlob(weights_, true) : GetBlob(texts_);
    plan.constant_bytes = bytes.size();
    if (owner_ && reinterpret_cast<uintptr_t>(bytes.data()) % kLine == 0) {
      plan.constants = {owner_, reinterpret_cast<std::byte*>(const_cast<char*>(bytes.data()))};
      return;
    }
    HostMemory& copy = copies_[bytes.data()];
    if (!copy) {
      copy = AllocateHost(bytes.size()).value_or(nullptr);
      if (!copy && !bytes.empty()) throw std::bad_alloc();
      std::ranges::copy(bytes, reinterpret_cast<char*>(copy.get()));
    }
    plan.constants = copy;
  }
  bool done() const { return rest_.empty(); }

 private:
  int64_t Number() {
    uint64_t bits = 0;
    for (int shift = 0, more = 1; more != 0; shift += 7, rest_.remove_prefix(1)) {
      Require(!rest_.empty() && shift < 64);
      bits |= static_cast<uint64_t>(rest_[0] & 0x7f) << shift;
      more = rest_[0] & 0x80;
    }
    return static_cast<int64_t>(bits >> 1 ^ -(bits & 1));
  }
  size_t UpTo(size_t most) {
    const size_t number = Number();
    Require(number <= most);
    return number;
  }

  template <std::integral T>
  void Get(T& value) {
    value = static_cast<T>(Number());
  }
  void Get(DType& type) { type = DType(UpTo(std::size(kDTypes) - 1)); }
  void Get(Layout& layout) { layout = Layout(UpTo(std::size(kLayouts) - 1)); }
  void Get(Condition::Relation& relation) {
    relation = Condition::Relation(UpTo(size_t(Condition::Relation::kBroadcastsTo)));
  }
  std::string_view Take(size_t size) {
    Require(size <= rest_.size());
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }
  std::string_view GetBlob(std::vector<std::string_view>& known, bool aligned = false) {
    const size_t index = UpTo(known.size());
    if (index == known.size()) {
      const size_t size = Number();
      if (aligned) Take(PaddingAt(rest_.data() - file_));
      known.push_back(Take(size));
      if (aligned) Take(PaddingAt(rest_.data() - file_));
    }
    return known[index];
  }
  void Get(std::string& text) { text = GetBlob(texts_); }
  void Get(Dim& dim) {
    // Parts are shared, so without these a few bytes could stand for an enormous expression.
    constexpr int kMaxDepth = 512, kMaxTerms = 1 << 16;
    const size_t index = UpTo(dims_.size());
    if (index == dims_.size()) {
      dims_.emplace_back();
      Require(++depth_ <= kMaxDepth);
      const int64_t constant = Number();
      Dim::Terms terms;
      Get(terms);
      --depth_;
      for (const auto& [coefficient, factors] : terms) {
        for (const auto& [function, symbol, arguments] : factors) {
          Require(function >= 0 && function <= static_cast<int>(dim::Function::kF32Max) &&
                  arguments.size() == CountArguments(static_cast<dim::Function>(function)));
        }
      }
      dims_[index] = Dim::FromTerms(constant, terms);
      Require(dims_[index].Complexity() <= kMaxTerms);
    }
    dim = dims_[index];
  }
  template <class T>
  void Get(std::vector<T>& list) {
    for (size_t count = UpTo(rest_.size()); count > 0; --count) Get(list.emplace_back());
  }
  template <class T>
    requires(!Scalar<T>)
  void Get(T& record) {
    Fields(*this, record);
  }

  const char* file_;
  std::string_view rest_;
  std::shared_ptr<const void> owner_;
  std::vector<std::string_view> texts_, weights_;
  std::vector<Dim> dims_;
  std::unordered_map<const char*, HostMemory> copies_;
  int depth_ = 0;
};

// A call binds the graph's symbols, then its own tensors', and last the plan's memory.
void CheckExpressions(const Plan& plan) {
  std::set<std::string> known;
  const auto bound_by = [](const std::set<std::string>& symbols, const Shape& dims) {
    for (const std::string& name : SymbolsOf(dims)) Require(symbols.contains(name));
  };
  const auto bound = [&](const Shape& dims) { bound_by(known, dims); };
  const auto sound = [&](const std::vector<Condition>& conditions) {
    for (const auto& [subject, value, relation, limit] : conditions) {
      bound({value, limit});
      Require(relation != Condition::Relation::kMultipleOf || limit.constant().value_or(0) > 0);
    }
  };
  const auto whole = [&](const Region& region) {
    for (const Shape& dims : {Shape{region.base, region.offset}, region.shape, region.strides})
      bound(dims);
    Require(region.shape.size() == region.strides.size());
  };
  for (const Port& port : plan.inputs) {
    for (const Dim& extent : port.type.shape) {
      Require(extent.constant() || extent.symbol());
      extent.CollectSymbols(known);
    }
  }
  for (const std::string& symbol : known)
    Require(Contains(plan.typical_sizes, symbol, &std::pair<std::string, int64_t>::first));
  for (const Condition& requirement : plan.requirements) {
    bound({requirement.bound});
    if (requirement.value.symbol() && requirement.relation == Condition::Relation::kEquals)
      requirement.value.CollectSymbols(known);  // It may define it.
    sound({requirement});
  }
  for (const Count& count : plan.counts) {
    bound({count.bound});
    Require(known.insert(count.symbol).second);
    sound(count.requirements);
  }
  for (const Port& port : plan.outputs) bound(port.type.shape);
  for (const Buffer& buffer : plan.buffers) bound({buffer.bytes});
  for (const auto& [ports, name] :
       {std::pair(&plan.inputs, &symbols::Input), {&plan.outputs, &symbols::Output}}) {
    for (size_t i = 0; i < ports->size(); ++i) {
      known.insert(name(i));
      for (int axis = 0; axis < (*ports)[i].type.rank(); ++axis)
        known.insert(symbols::Stride(name(i), axis));
    }
  }
  const std::set<std::string> of_call = known;
  if (!plan.on_cpu()) known.insert(symbols::kArch);
  for (const Step& step : plan.steps) {
    bound({step.elements});
    for (const Variant& variant : step.variants) sound(variant.guard);
  }
  known.insert({symbols::kConstants, symbols::kInvalidBoxes, symbols::kBadIndices, symbols::kTable,
                symbols::kTickets, symbols::kMultiprocessors});
  for (const Count& count : plan.counts) known.insert(symbols::AddressOf(count.symbol));
  for (size_t i = 0; i < plan.buffers.size(); ++i) known.insert(symbols::Buffer(i));
  for (const Step& step : plan.steps) {
    for (const auto* regions : {&step.reads, &step.writes}) std::ranges::for_each(*regions, whole);
    for (const Variant& variant : step.variants) {
      for (const Launch& launch : variant.launches) {
        bound({launch.blocks, launch.work.tiles});
        bound_by(of_call, {launch.scratch_bytes});
        bound(launch.arguments);
        for (const auto& [tensor, box, steps, lower, upper] : launch.descriptors) {
          whole(tensor);
          for (const Shape& corner : {lower, upper}) bound(corner);
          const size_t rank = tensor.shape.size();
          Require(rank >= 2 && box.size() == (steps.empty() ? rank : 2) &&
                  lower.size() == steps.size() && upper.size() == steps.size() &&
                  (steps.empty() || steps.size() == rank - 2));
        }
      }
    }
  }
}

// The checksum is no signature, so what the host will index with is checked too.
void CheckIndices(const Plan& plan) {
  const auto below = [](int index, size_t count) { Require(static_cast<size_t>(index) < count); };
  for (const int64_t words : {plan.table_words, plan.tickets})
    Require(words >= 0 && words <= kMaxExtent);
  Require(plan.arch >= 0 && plan.on_cpu() != plan.isa.empty() &&
          plan.model_inputs.size() == plan.inputs.size() &&
          plan.model_outputs.size() == plan.outputs.size());
  for (const auto* ports : {&plan.inputs, &plan.outputs, &plan.model_inputs, &plan.model_outputs}) {
    for (const auto& [name, type] : *ports)
      Require(type.layout == Layout::kRowMajor ? type.rank() <= kMaxRank : type.rank() == 4);
  }
  for (const Buffer& buffer : plan.buffers) below(buffer.slot, plan.buffers.size());
  for (const Step& step : plan.steps) {
    if (step.count != -1) below(step.count, step.ops.empty() ? 0 : plan.counts.size());
    for (const int earlier : step.after) below(earlier, &step - plan.steps.data());
    Require(!step.variants.empty() && step.variants.back().guard.empty() &&
            !step.variants.back().unproven);
    for (const Variant& variant : step.variants) {
      for (const int buffer : variant.scratch) below(buffer, plan.buffers.size());
      for (const Launch& launch : variant.launches) {
        below(launch.module, plan.modules.size());
        Require(launch.work.most_splits > 0);
      }
    }
  }
}

}  // namespace

void EncodePlans(const std::vector<Plan>& plans, std::string& file) {
  Writer writer(file);
  writer(const_cast<std::vector<Plan>&>(plans));
}

std::optional<std::vector<Plan>> DecodePlans(std::string_view file, size_t start, uint64_t version,
                                             const std::shared_ptr<const void>& owner) try {
  std::vector<Plan> plans;
  Reader reader(file, start, version, owner);
  reader(plans);
  Require(reader.done() && !plans.empty());
  std::ranges::for_each(plans, CheckIndices);
  std::ranges::for_each(plans, CheckExpressions);
  return plans;
} catch (const std::range_error&) {
  return std::nullopt;
}

}  // namespace detfuse
