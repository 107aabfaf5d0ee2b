#include "codegen/cpu/section.h"

#include "codegen/cpu/math.h"
#include "codegen/cpu/sample.h"
#include "ops/ops.h"

namespace detfuse::cpu {
namespace {

// Where the run of an access lies, if it passes through a transposed block.
using Detours = absl::flat_hash_map<const Access*, Value>;

class StageEmitter {
 public:
  StageEmitter(Code& code, const Section& section, const Run& run, const Detours& detours)
      : code_(code), section_(section), run_(run), detours_(detours) {}

  Value Emit(const std::optional<Value>& given) {
    for (const Access& load : section_.loads) {
      loaded_.push_back(load.sampler ? Sample(code_, load, run_)
                        : detours_.contains(&load)
                            ? Load(detours_.at(&load), code_.lanes)
                            : code_.Read(code_.MemoryOf(load, run_.axis), run_));
    }
    for (const Node* node : section_.nodes) {
      const Value exact = given && node == section_.nodes[0] ? *given : ValueOf(*node);
      values_[node] = Round(code_.Typed(exact, exact.scalar), node->type.dtype);
    }
    for (const Access& store : section_.stores) {
      const Value& value = values_.at(store.value);
      if (detours_.contains(&store)) {
        Store(detours_.at(&store), code_.Typed(value, "float", code_.lanes));
      } else {
        code_.Write(code_.MemoryOf(store, run_.axis), run_, value);
      }
    }
    return values_.at(section_.nodes.back());
  }

 private:
  Value Literal(const Node& constant) {
    return VisitDType(constant.type.dtype, [&]<class T>(T) {
      const T value = *constant.value.as<T>();
      return std::is_integral_v<T> ? code_.Typed(CastElement<int64_t>(value), "i64")
                                   : code_.Typed(CastElement<float>(value), "float");
    });
  }

  Value Extents(const Node& node) {
    const Shape strides = DenseStrides(node.type.shape, Layout::kRowMajor);
    const Shape& values = node.get(attr::kValues);
    Value index = 0;
    for (int axis = 0; axis < std::ssize(strides) && values.size() > 1; ++axis) {
      const Value lane = axis == run_.axis ? code_.Iota("i64", code_.lanes) : 0;
      index = index + (run_.at[axis] + lane) * code_.Size(strides[axis]);
    }
    return code_.Lookup(values, Max(Min(index, values.size() - 1), 0));
  }

  Value Operand(const Node& node, int i) {
    const Access* load = section_.LoadOf(node, i);
    if (load) return loaded_[load - section_.loads.data()];
    return IsLiteral(*node.operands[i]) ? Literal(*node.operands[i]) : values_.at(node.operands[i]);
  }

  Value ValueOf(const Node& node) {
    if (node.is(OpKind::kSampler)) return node.is(op::kExtents) ? Extents(node) : Operand(node, 0);
    Values operands;
    for (int i = 0; i < std::ssize(node.operands); ++i)
      operands.push_back(ComputesInFloat(node) ? ToFloat(Operand(node, i)) : Operand(node, i));
    return Compute(*node.op->formula, operands);
  }

  Code& code_;
  const Section& section_;
  const Run& run_;
  const Detours& detours_;
  Values loaded_;
  NodeMap<Value> values_;
};

std::vector<const Access*> Transposed(const std::vector<Access>& accesses) {
  std::vector<const Access*> found;
  for (const Access& access : accesses) {
    if (access.second_lanes > 1) found.push_back(&access);
  }
  return found;
}

// An anchor repeats its epilogue for every vector that it holds, so that must be short.
bool RunsInRegisters(const Schedule& schedule) {
  constexpr size_t kMaxOps = 12;
  const auto whole_vectors = [](const Access& access) {
    return access.lanes > 1 || access.view.shape[1] == 1 || access.view.strides[1] == 0;
  };
  const Section& body = schedule.body;
  return schedule.branches.empty() && body.nodes.size() <= kMaxOps &&
         std::ranges::all_of(body.loads, whole_vectors) &&
         std::ranges::all_of(body.stores, whole_vectors);
}

}  // namespace

Value EmitSection(Code& code, const Section& section, const Run& run,
                  const std::optional<Value>& given) {
  return StageEmitter(code, section, run, {}).Emit(given);
}

Value ReadMap(Code& code, const Run& run, const Value& inside) {
  const Schedule& schedule = code.schedule;
  if (schedule.prologue.nodes.empty())
    return code.Typed(code.Read(code.MemoryOf(schedule.map(), schedule.axis), run, inside), "float",
                      code.lanes);
  const Variable value(code, code.Splat(0));
  code.If(inside, [&] { value.Set(EmitSection(code, schedule.prologue, run)); });
  return *value;
}

void EmitTileLoop(Code& code, const Section& section, const Region& region, const Given& given) {
  const Span &first = region.first, &second = region.second;
  const int lanes = code.lanes;
  const auto at = [&](const Value& i, const Value& j) {
    return Moved(Moved(region.at, first.axis, i), second.axis, j * region.step);
  };
  const auto emit = [&](const Value& i, const Value& mask, const Value& j, const Detours& detours) {
    const Run run{at(i, j), first.axis, mask};
    StageEmitter(code, section, run, detours)
        .Emit(given ? std::optional(given(run, i, j)) : std::nullopt);
  };
  const auto loads = Transposed(section.loads), stores = Transposed(section.stores);
  if ((loads.empty() && stores.empty()) || region.step != 1) {
    return code.For(second.count, [&](const Value& j) {
      code.ForEachRun(first, [&](const Value& i, const Value& mask) { emit(i, mask, j, {}); });
    });
  }
  Detours blocks;
  for (const auto* accesses : {&loads, &stores}) {
    for (const Access* access : *accesses) blocks[access] = code.Array("float", lanes * lanes);
  }
  code.ForEachRun(first, [&](const Value& i, const Value& mask) {
    code.For(0, second.count, lanes, [&](const Value& j) {
      const Span down{first.axis, first.count - i, mask.is(1)};
      const Span across{second.axis, second.whole ? lanes : Min(second.count - j, lanes),
                        second.whole};
      for (const Access* load : loads) {
        const Values block =
            code.ReadBlock(code.MemoryOf(*load, first.axis), at(i, j), down, across);
        for (int l = 0; l < lanes; ++l) Store(blocks[load] + l * lanes, block[l]);
      }
      code.For(across.count, [&](const Value& l) {
        Detours rows;
        for (const auto* accesses : {&loads, &stores}) {
          for (const Access* access : *accesses) rows[access] = blocks[access] + l * lanes;
        }
        emit(i, mask, j + l, rows);
      });
      for (const Access* store : stores) {
        Values block;
        for (int l = 0; l < lanes; ++l) block.push_back(Load(blocks[store] + l * lanes, lanes));
        code.WriteBlock(code.MemoryOf(*store, first.axis), at(i, j), down, across, block);
      }
    });
  });
}

Results::Results(Code& code, const Dim& slots, int64_t width)
    : code_(code),
      width_(width),
      direct_(RunsInRegisters(code.schedule)),
      accumulators_(code.Scratch(slots * width + code.lanes)) {}

void Results::Put(const Run& run, const Value& slot, const Value& column,
                  const Value& value) const {
  if (!direct_) return Store(At(slot, column), value);
  EmitSection(code_, code_.schedule.body, run, value);
}

void Results::Flush(const Region& region, const Value& slot) const {
  if (direct_) return;
  const Schedule& schedule = code_.schedule;
  const auto from = [&](const Value& column) -> Given {
    return [&, column](const Run&, const Value& i, const Value& j) {
      return Round(Load(At(slot + j, column + i), code_.lanes), schedule.anchor->type.dtype);
    };
  };
  if (!schedule.body.stores.empty()) EmitTileLoop(code_, schedule.body, region, from(0));
  for (const Section& branch : schedule.branches) {
    const Ints& range = branch.nodes[0]->get(attr::kRange);
    const Value low = Max(region.at[1], range[0]),
                high = Min(region.at[1] + region.first.count, range[1]);
    Region part = region;
    part.at[1] = low - range[0];
    part.first = {1, high - low, range[0] % code_.lanes == 0 && range[1] % code_.lanes == 0};
    code_.If(low < high, [&] { EmitTileLoop(code_, branch, part, from(low - region.at[1])); });
  }
}

}  // namespace detfuse::cpu
