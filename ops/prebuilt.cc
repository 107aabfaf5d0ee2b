#include "ops/prebuilt.h"

#include <bit>

#include "ops/embedded.h"
#include "ops/roi_align.h"

namespace detfuse {
namespace {

constexpr int kThreads = 256;
constexpr size_t kStepWords = 3;  // In the pointwise kernel's program.

Kernel Prebuilt(const std::string& name, std::string entry, const Node& node, int arch) {
  const DeviceFiles& files = EmbeddedFiles();
  const std::string path = Cat("ops/", name, ".cu");
  Module module{name, InlineIncludes(files.at(path), files)};
  // A cubin also runs on later minor versions.
  for (int built = arch; built >= arch / 10 * 10 && module.cubin.empty(); --built) {
    if (const auto found = files.find(Cat(path, ".sm_", built)); found != files.end()) {
      module.cubin = found->second;
      module.ptx = files.at(path + ".ptx");
    }
  }
  return {module, {0, std::move(entry), CeilDiv(Product(node.type.shape), kThreads), kThreads}};
}

void Append(std::vector<Dim>& arguments, Shape values, size_t count) {
  values.resize(count);
  arguments.insert(arguments.end(), values.begin(), values.end());
}

void Append(std::vector<Dim>& arguments, const KernelOperand& operand, size_t rank) {
  Append(arguments, {operand.address, static_cast<int>(operand.dtype)}, 2);
  Append(arguments, operand.strides, rank);
}

void AppendPostfix(Shape& program, const Formula& formula) {
  for (const Formula& argument : formula.arguments) AppendPostfix(program, argument);
  const bool number = formula.kind == Formula::Kind::kNumber;
  Append(program,
         {static_cast<int>(formula.kind), std::ssize(formula.arguments),
          number ? int64_t{std::bit_cast<uint32_t>(formula.number)} : formula.operand},
         kStepWords);
}

}  // namespace

Kernel LaunchRoiAlign(const Node& node, const std::vector<KernelOperand>& operands, int arch) {
  Kernel kernel =
      Prebuilt("roi_align_kernel", Cat("roi_align_", node.data().type.dtype), node, arch);
  std::vector<Dim>& arguments = kernel.launch.arguments;
  for (const KernelOperand& operand : operands) Append(arguments, operand, operand.strides.size());
  arguments.push_back(node.type.shape[0]);
  Append(arguments, node.data().type.shape, 4);
  const roi::Settings settings = RoiSettingsOf(node);
  arguments.insert(
      arguments.end(),
      {settings.bins_y, settings.bins_x, std::bit_cast<uint32_t>(settings.scale), settings.ratio,
       settings.aligned, static_cast<int>(settings.mode), Dim::Symbol(symbols::kInvalidBoxes)});
  return kernel;
}

Kernel LaunchPointwise(const Node& node, const std::vector<KernelOperand>& operands, int arch) {
  constexpr size_t kOperands = 6, kSteps = 24;  // As in the kernel's `Arguments`.
  Kernel kernel = Prebuilt("pointwise_kernel", "pointwise", node, arch);
  std::vector<Dim>& arguments = kernel.launch.arguments;
  arguments = {Product(node.type.shape), node.type.rank()};
  Append(arguments, node.type.shape, kMaxRank);
  Append(arguments, operands.back(), kMaxRank);
  for (size_t i = 0; i < kOperands; ++i)
    Append(arguments, operands[std::min(i, operands.size() - 1)], kMaxRank);
  Shape program;
  AppendPostfix(program, *node.op->formula);
  arguments.emplace_back(program.size() / kStepWords);
  Append(arguments, program, kStepWords * kSteps);
  return kernel;
}

}  // namespace detfuse
