#include "tools/job.h"

#include "api/device.h"
#include "api/model.h"
#include "tools/npy.h"

namespace detfuse {
namespace {

StatusOr<Device> OpenDevice(const std::string& kind, const std::vector<int>& archs) {
  if (kind == "ref") return Device{kind};
  if (kind == "cpu") {
    return absl::UnimplementedError(
        "this detfuse has no CPU back end; --device ref and --device sim need no GPU");
  }
  Device device{kind};
  ASSIGN_OR_RETURN(device.driver, kind == "sim" ? OpenSimulator() : OpenCudaDriver());
  ASSIGN_OR_RETURN(device.gpu,
                   FindGpu(device.driver, archs.empty() ? std::nullopt : std::optional(archs[0])));
  return device;
}

}  // namespace

StatusOr<Device> ChooseDevice(const Flags& flags) {
  if (flags.device != "auto") return OpenDevice(flags.device, flags.archs);
  const StatusOr<Device> gpu = OpenDevice("cuda", {});
  if (gpu.ok()) return OpenDevice("cuda", flags.archs);
  Note("using --device ref, since no GPU was found (", gpu.status().message(),
       "); --device sim runs the CUDA kernels without one");
  return Device{"ref"};
}

StatusOr<std::vector<int>> ChooseArchs(const Flags& flags) {
  const int usual = PassOptions().arch;
  if (!flags.archs.empty() && flags.device != "cpu") return flags.archs;
  const bool automatic = flags.device == "auto";
  const StatusOr<Device> device = OpenDevice(automatic ? "cuda" : flags.device, {});
  if (device.ok()) return std::vector{device->kind == "ref" ? usual : device->gpu.arch};
  if (!automatic) return device.status();
  Note("no GPU was found, so the target is sm_", usual, "; --arch names another");
  return std::vector{usual};
}

StatusOr<Compiled> CompileFor(const Graph& model, CompileOptions options, int arch,
                              int driver_version) {
  options.arch = arch;
  options.driver_version = driver_version;
  ASSIGN_OR_RETURN(Compiled compiled, Compile(model, std::move(options)));
  if (!compiled.nvrtc.ok()) Note("using prebuilt kernels, unfused: ", compiled.nvrtc.message());
  if (!compiled.build.cache.ok()) Note("kernels were not cached: ", compiled.build.cache.message());
  return compiled;
}

LoadOptions LoadOptionsOf(const Flags& flags, const NamedTensors& inputs) {
  LoadOptions options = flags.load;
  options.find_pyramids = !flags.options.disable.contains("pyramid");
  for (const auto& [name, tensor] : inputs)
    options.samples[name] = {tensor.dtype, ToShape(tensor.shape)};
  return options;
}

StatusOr<Graph> Load(const Flags& flags, const NamedTensors& inputs,
                     std::vector<Refusal>* refusals) {
  ASSIGN_OR_RETURN(Graph model, LoadModel(flags.model, LoadOptionsOf(flags, inputs), refusals));
  RETURN_IF_ERROR(Choices::Resolve(model, flags.options).status());
  return model;
}

StatusOr<NamedTensors> ReadInputs(const Flags& flags) {
  NamedTensors tensors;
  for (const auto& [name, path] : flags.inputs) {
    const std::string where = Cat("input ", Quoted(name));
    ASSIGN_OR_RETURN(const std::string bytes, Annotate(ReadFile(path), where));
    ASSIGN_OR_RETURN(tensors[name], Annotate(DecodeNpy(bytes), Cat(where, ": ", path.string())));
  }
  return tensors;
}

StatusOr<std::vector<Tensor>> ToPlanInputs(const Flags& flags, const Graph& model, const Plan& plan,
                                           std::vector<Tensor> inputs) {
  RETURN_IF_ERROR(BindShapes(model.InputPorts(), inputs).status());
  for (size_t i = 0; flags.options.native_edges && i < inputs.size(); ++i) {
    const Type& type = plan.inputs[i].type;
    ASSIGN_OR_RETURN(inputs[i], Convert(inputs[i], type.dtype, type.layout));
  }
  return inputs;
}

}  // namespace detfuse
