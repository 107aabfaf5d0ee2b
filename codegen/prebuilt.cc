#include "codegen/prebuilt.h"

#include "ops/embedded.h"
#include "ops/ops.h"
#include "ops/roi_align.h"

namespace detfuse {
namespace {

constexpr int kThreads = 256;
constexpr size_t kStepWords = 3;  // In the pointwise kernel's program.

Kernel Prebuilt(const std::string& name, std::string entry, const Shape& shape, int arch) {
  const DeviceFiles& files = EmbeddedFiles();
  const std::string path = Cat("ops/", name, ".cu");
  Module module{name, InlineIncludes(files.at(path), files)};
  // A cubin also runs on later minor versions.
  for (int built = arch; built >= arch / 10 * 10 && module.binary.empty(); --built) {
    if (const auto found = files.find(Cat(path, ".sm_", built)); found != files.end()) {
      module.binary = found->second;
      module.assembly = files.at(path + ".ptx");
    }
  }
  return {module, {0, std::move(entry), CeilDiv(Product(shape), kThreads), kThreads}};
}

void AppendPostfix(Shape& program, const Formula& formula) {
  for (const Formula& argument : formula.arguments) AppendPostfix(program, argument);
  const bool number = formula.kind == Formula::Kind::kNumber;
  program.insert(program.end(), {static_cast<int>(formula.kind), std::ssize(formula.arguments),
                                 number ? int64_t{BitsOf(formula.number)} : formula.operand});
}

}  // namespace

void AppendView(Shape& arguments, const View& view) {
  arguments.insert(arguments.end(), {view.address(), static_cast<int>(view.dtype)});
  arguments.insert(arguments.end(), view.strides.begin(), view.strides.end());
}

int PrebuiltVersion() { return std::stoi(std::string(EmbeddedFiles().at("nvrtc"))); }

std::vector<Kernel> LaunchRoiAlign(const Schedule& schedule, int arch) {
  const Node& node = *schedule.anchor;
  const std::vector<Access>& loads = schedule.anchor_loads;
  std::vector<Kernel> kernels;
  for (const auto& [map, settings, least_area, area_limit] : LevelsOf(node)) {
    if (least_area == area_limit) continue;
    const Type& type = node.operands[map]->type;
    for (const auto& [boxes, first, count] : BoxListsOf(node)) {
      Shape shape = node.type.shape;
      shape[0] = count;
      View out = schedule.body.stores[0].view;
      out.offset = out.offset + first * out.strides[0];
      kernels.push_back(
          arch == 0 ? HandWritten("roi_align", count, {})
                    : Prebuilt("roi_align_kernel", Cat("roi_align_", type.dtype), shape, arch));
      std::vector<Dim>& arguments = kernels.back().launch.arguments;
      for (const View& operand : {loads[boxes].view, loads[boxes + 1].view, loads[map].view, out})
        AppendView(arguments, operand);
      arguments.insert(
          arguments.end(),
          {count, type.shape[0], shape[1], type.shape[2], type.shape[3], settings.bins_y,
           settings.bins_x, BitsOf(settings.scale), settings.ratio, settings.aligned,
           static_cast<int>(settings.mode), static_cast<int>(settings.method),
           BitsOf(settings.angle_scale), node.get(attr::kPositionSensitive), BitsOf(least_area),
           BitsOf(area_limit), DropsNegativeAreas(node), Dim::Symbol(symbols::kInvalidBoxes)});
    }
  }
  return kernels;
}

Kernel LaunchPointwise(const Node& node, const ViewOf& view_of, int arch) {
  constexpr size_t kOperands = 6, kSteps = 24;  // As in the kernel's `Arguments`.
  Kernel kernel = Prebuilt("pointwise_kernel", "pointwise", node.type.shape, arch);
  std::vector<Dim>& arguments = kernel.launch.arguments;
  arguments = {ComputesInFloat(node), Product(node.type.shape), node.type.rank()};
  const auto append = [&](Shape values, size_t count) {
    values.resize(count);
    arguments.insert(arguments.end(), values.begin(), values.end());
  };
  append(node.type.shape, kMaxRank);
  const auto append_view = [&](View view) {
    view.strides.resize(kMaxRank);
    AppendView(arguments, view);
  };
  append_view(*view_of(&node));
  for (size_t i = 0; i < kOperands; ++i) {
    append_view(i < node.operands.size()
                    ? Broadcast(*view_of(node.operands[i]), node.type.shape, FirstAxis(node, i))
                    : *view_of(&node));
  }
  Shape program;
  AppendPostfix(program, *node.op->formula);
  arguments.emplace_back(program.size() / kStepWords);
  append(program, kStepWords * kSteps);
  return kernel;
}

}  // namespace detfuse
