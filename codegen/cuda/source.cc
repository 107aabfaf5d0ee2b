#include "codegen/cuda/source.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "ops/embedded.h"
#include "ops/ops.h"
#include "ops/window.h"

namespace detfuse {
namespace {

std::string Bits(float value) {
  return absl::StrFormat("__uint_as_float(0x%08x)", std::bit_cast<uint32_t>(value));
}

std::string Literal(const Node& constant) {
  return VisitDType(constant.type.dtype,
                    [&]<class T>(T) { return Bits(static_cast<float>(*constant.value.as<T>())); });
}

std::string Print(const Formula& formula, const std::vector<std::string>& operands) {
  // The functions of formula.cuh, by `Formula::Kind`.
  constexpr std::string_view kFunctions[] = {"",    "",    "Add",  "Sub",     "Mul",  "Div",
                                             "Min", "Max", "Sqrt", "Sigmoid", "Tanh", "IfNegative"};
  if (formula.kind == Formula::Kind::kOperand) return operands[formula.operand];
  if (formula.kind == Formula::Kind::kNumber) return Bits(formula.number);
  const auto print = [&](const Formula& argument) { return Print(argument, operands); };
  return Cat(kFunctions[static_cast<int>(formula.kind)], "(", Join(formula.arguments, ", ", print),
             ")");
}

std::string_view WideType(const Node& node) { return IsFloat(node.type.dtype) ? "f32" : "i64"; }

}  // namespace

std::string KernelSource::Long(const Dim& dim) {
  if (dim.constant()) return Cat(dim, "LL");
  const size_t index = std::ranges::find(arguments_, dim) - arguments_.begin();
  if (index == arguments_.size()) arguments_.push_back(dim);
  return Cat("a.v[", index, "]");
}

std::string KernelSource::Int(const Dim& dim) {
  return dim.constant() ? Cat(dim) : Cat("i32(", Long(dim), ")");
}

std::string KernelSource::Pointer(const View& view, bool writes) {
  return Cat("Global<", writes ? "" : "const ", view.dtype, ">(", Long(view.address()), ")");
}

std::string KernelSource::MapOf(const Access& access, int axis) {
  Shape strides = access.view.map.strides;
  if (access.lanes > 1) strides[axis] = 1;
  const std::string pointer = Pointer(access.view, false);
  return Cat("Map<", access.view.dtype, ">{", pointer, ", {",
             Join(strides, ", ", [&](const Dim& stride) { return Long(stride); }), "}}");
}

std::string KernelSource::WindowOfAnchor() {
  const auto print = [&](const WindowAxis& axis) {
    const Shape fields = {axis.in, axis.out, axis.taps, axis.pad, axis.stride, axis.dilation};
    return Cat("{", Join(fields, ", ", [&](const Dim& field) { return Int(field); }), "}");
  };
  return Cat("Window{", Join(WindowOf(*schedule_.anchor), ", ", print), "}");
}

void KernelSource::Define(std::string_view name, int64_t value) {
  constants_ += Cat("  static constexpr int ", name, " = ", value, ";\n");
}

std::string KernelSource::Transfer(const Access& access, bool writes, std::string_view array) {
  const int lanes = std::min(access.lanes, run_);
  Shape strides = access.view.map.strides;
  if (access.lanes > 1) strides[schedule_.axis] = 1;
  std::string start = Pointer(access.view, writes);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] != 0) start += Cat(" + i[", axis, "] * ", Long(strides[axis]));
  }
  return Cat("  ", writes ? "Store<" : "Load<", lanes, ">(", start, ", ",
             Long(strides[schedule_.axis]), ", count, ", array, ");\n");
}

// Loaded operands are `inN`, values `vN` and results `outN`.
std::string KernelSource::Epilogue() {
  const std::vector<Access>& loads = schedule_.loads;
  std::string before, inside, after;
  for (size_t i = 0; i < loads.size(); ++i) {
    before += Cat("  ", WideType(*loads[i].value), " in", i, "[", run_, "];\n");
    before += Transfer(loads[i], false, Cat("in", i));
  }

  NodeMap<std::string> names;
  int results = 0;
  const auto define = [&](const Node& node, std::string value) {
    if (const auto store = std::ranges::find(schedule_.stores, &node, &Access::value);
        store != schedule_.stores.end()) {
      const std::string array = Cat("out", results++);
      before += Cat("  ", WideType(node), " ", array, "[", run_, "];\n");
      after += Transfer(*store, true, array);
      value = Cat(array, "[l] = ", value);
    }
    const std::string name = Cat("v", names.size());
    names[&node] = name;
    inside += Cat("    [[maybe_unused]] const ", WideType(node), " ", name, " = Round<",
                  node.type.dtype, ">(", value, ");  // ", node.op->name, "\n");
  };
  if (schedule_.anchor) define(*schedule_.anchor, "run[l]");
  for (const Node* node : schedule_.epilogue) {
    std::vector<std::string> operands;
    for (int i = 0; i < std::ssize(node->operands); ++i) {
      const Node* operand = node->operands[i];
      const auto load = std::ranges::find_if(loads, [&](const Access& access) {
        return access.value == operand && access.first_axis == FirstAxis(*node, i);
      });
      operands.push_back(load != loads.end()   ? Cat("in", load - loads.begin(), "[l]")
                         : IsLiteral(*operand) ? Literal(*operand)
                                               : names.at(operand));
    }
    define(*node, Print(*node->op->formula, operands));
  }
  return Cat(
      "DEVICE void Epilogue(const Arguments& a, const int* i, int count, const f32* run) {\n",
      before, "#pragma unroll\n  for (int l = 0; l < ", run_, "; ++l) {\n", inside, "  }\n", after,
      "}\n");
}

Kernel KernelSource::Finish(std::string_view header, const Dim& blocks, int threads,
                            int shared_bytes) {
  const std::string epilogue = Epilogue();
  if (arguments_.empty()) arguments_.emplace_back();
  const std::string entry = Cat(schedule_.family);
  const auto include = [](std::string_view path) { return Cat("#include \"", path, "\"\n"); };
  const std::string source =
      Cat(include("ops/device/formula.cuh"), include(Cat("codegen/cuda/device/", header)),
          "\n// What follows is generated for one group.\n\n", "struct Arguments {\n  i64 v[",
          arguments_.size(), "];\n};\n\n",
          constants_.empty() ? "" : Cat("struct P {\n", constants_, "};\n\n"), epilogue,
          "\nextern \"C\" __global__ void __launch_bounds__(", threads, ") ", entry,
          "(const Arguments a) {\n",
          "  const auto epilogue = [&](const int* i, int count, const f32* run) { Epilogue(a, i, "
          "count, run); };\n",
          body_, "}\n");
  return {{entry, InlineIncludes(source, EmbeddedFiles())},
          {0, entry, blocks, threads, shared_bytes, arguments_}};
}

}  // namespace detfuse
