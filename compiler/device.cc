#include "compiler/device.h"

#include <malloc.h>

#include "absl/strings/numbers.h"
#include "base/sources.h"
#include "codegen/cpu/backend.h"
#include "compiler/flags.h"
#include "runtime/cpu/executable.h"

namespace detfuse {

using enum DeviceKind;

namespace {

// The first GPU of the first of `archs` or, if there is none, of each architecture.
StatusOr<std::vector<Device>> FindGpus(DeviceKind kind, const std::vector<Arch>& archs) {
  ASSIGN_OR_RETURN(const Driver driver, kind == kSim ? OpenSimulator() : OpenCudaDriver());
  if (!archs.empty()) {
    ASSIGN_OR_RETURN(const GpuInfo gpu, FindGpu(driver, archs[0].number));
    return std::vector<Device>{{kind, archs[0], driver, gpu}};
  }
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus(driver));
  if (gpus.empty()) return UnavailableError("the driver lists no GPU");
  std::vector<Device> devices;
  for (const GpuInfo& gpu : gpus) {
    if (!Contains(devices, Arch{gpu.arch}, &Device::arch))
      devices.push_back({kind, {gpu.arch}, driver, gpu});
  }
  return devices;
}

Status CheckCpu() { return cpu::MakeToolchain(HostCpu(), false).status(); }

StatusOr<Device> ThisCpu(const Request& request) {
  RETURN_IF_ERROR(CheckCpu());
  ASSIGN_OR_RETURN(const Cpu* cap, CapOf(request));
  const Cpu& host = HostCpu(cap);
  if (cap && cap < &host) {
    return InvalidArgumentError("this CPU is ", host.machine, ", and cannot run kernels for ",
                                cap->isa);
  }
  return Device{kCpu, {.cpu = &host}};
}

StatusOr<std::vector<Device>> FindDevices(const Request& request) {
  DeviceKind kind = request.device;
  if (kind == kAuto) {
    const Status gpu = FindGpus(kCuda, {}).status();
    const Status cpu = gpu.ok() || !request.from_command ? OkStatus() : CheckCpu();
    kind = gpu.ok() ? kCuda : cpu.ok() ? kCpu : kRef;
    if (!gpu.ok()) {
      request.remark(Cat("using ", request.from_command ? Cat("--device ", kind) : "the CPU",
                         ", since no GPU was found (", gpu.message(), ")", cpu.ok() ? "" : ", and ",
                         cpu.message()));
    }
  }
  if (kind == kCuda || kind == kSim) return FindGpus(kind, request.archs);
  if (kind == kRef) return std::vector<Device>{{kind}};
  ASSIGN_OR_RETURN(const Device cpu, ThisCpu(request));
  return std::vector{cpu};
}

// A host must be able to give the same tensors, whichever plan its machine takes.
Status CheckSameTypes(const Plan& a, const Plan& b) {
  const auto dtype = [](const Port& port) { return port.type.dtype; };
  if (std::ranges::equal(a.inputs, b.inputs, {}, dtype, dtype) &&
      std::ranges::equal(a.outputs, b.outputs, {}, dtype, dtype))
    return {};
  return InvalidArgumentError("with native edges, the ports would have one type on ", ArchName(a),
                              " and another on ", ArchName(b), "; compile them apart");
}

}  // namespace

StatusOr<Arch> ParseArch(const std::string& word) {
  const std::string plain =
      word.substr(0, word.size() - (word.ends_with('a') || word.ends_with('f')));
  int arch = 0;
  if (plain.starts_with("sm_") && absl::SimpleAtoi(plain.substr(3), &arch) && arch >= 60)
    return Arch{arch, word == "sm_90"};
  if (const GpuModel* gpu = FindGpuModel(word)) return Arch{gpu->arch, false, gpu};
  if (const Cpu* cpu = FindCpu(word)) return Arch{.cpu = cpu};
  return InvalidArgumentError(Quoted(word), " is not sm_60 or later, nor one of the GPUs ",
                              Join(KnownGpus(), ", ", &GpuModel::name),
                              ", nor one of the instruction sets ", IsaNames());
}

std::string ToString(const Arch& arch) {
  if (arch.cpu) return Cat(arch.cpu->isa);
  if (arch.named) return Cat(arch.named->name);
  return Cat("sm_", arch.number, arch.number == 90 && !arch.portable ? "a" : "");
}

Path Request::TuningPath() const {
  if (!tuning.empty() || !CacheFolder(options.cache_dir).Trusted()) return tuning;
  return options.cache_dir / "tuning.json";
}

StatusOr<const Cpu*> CapOf(const Request& request) {
  return request.from_command ? request.isa : CapOfEnvironment();
}

StatusOr<Device> ChooseDevice(const Request& request) {
  ASSIGN_OR_RETURN(const std::vector<Device> devices, FindDevices(request));
  return devices[0];
}

StatusOr<std::vector<Device>> DevicesToCompileFor(const Request& request) {
  if (request.archs.empty()) return FindDevices(request);
  std::vector<Device> devices;
  for (const Arch& arch : request.archs) {
    if (Contains(devices, arch, &Device::arch)) continue;
    for (const Arch& other : request.archs) {
      if (arch.cpu || arch.number != other.number || arch.portable != other.portable ||
          arch == other)
        continue;
      return InvalidArgumentError(arch, " and ", other, " are both sm_", arch.number,
                                  ", and an artifact has one plan for each architecture");
    }
    devices.push_back({arch.cpu ? kCpu : kCuda, arch});
  }
  if (request.device == kCpu && !Contains(devices, kCpu, &Device::kind)) {
    ASSIGN_OR_RETURN(const Device cpu, ThisCpu(request));
    devices.insert(devices.begin(), cpu);
  }
  if ((request.device == kCuda || request.device == kSim) &&
      !Contains(devices, kCuda, &Device::kind)) {
    ASSIGN_OR_RETURN(const std::vector<Device> gpus, FindGpus(request.device, {}));
    devices.insert(devices.begin(), gpus[0]);
  }
  return devices;
}

StatusOr<CompileOptions> OptionsFor(const Request& request, const Device& device) {
  CompileOptions options = request.options;
  if (device.kind == kRef) return options;
  if (device.kind == kCpu) {
    options.cpu = *device.arch.cpu;
    if (std::exchange(options.precision, Precision::kFp32) != Precision::kFp32)
      request.remark(Cat("the CPU computes in fp32, whatever ",
                         request.from_command ? "--" : "the ", "precision says"));
    return options;
  }
  options.arch = device.arch.number;
  options.portable = device.arch.portable;
  if (device.real_gpu()) options.gpu = ModelOf(*device.gpu);
  if (device.arch.named) options.gpu = *device.arch.named;
  options.driver_version = device.driver.version;
  std::optional<Sources::Scope> apart;
  if (request.tuning.empty()) {
    apart.emplace();  // The cache's own file says nothing of this model's privacy.
  } else if (!request.tune) {
    RETURN_IF_ERROR(ReadFile(request.tuning).status());
  }
  ASSIGN_OR_RETURN(const Tuning file, Tuning::Read(request.TuningPath()));
  options.tuned_on = device.real_gpu() ? device.gpu->name : "";
  options.tuned = file.For(options.tuned_on, options.arch);
  return options;
}

StatusOr<Compiled> CompileFor(const Request& request, Graph model, const CompileOptions& options) {
  ASSIGN_OR_RETURN(Compiled compiled, Compile(std::move(model), options));
  std::ranges::for_each(compiled.remarks, request.remark);
  if (request.from_command) malloc_trim(0);
  return compiled;
}

StatusOr<std::vector<Compiled>> CompileForEach(const Request& request,
                                               const std::vector<Device>& devices,
                                               const Graph& model) {
  return CompileForEach(request, devices, model.Clone());
}

StatusOr<std::vector<Compiled>> CompileForEach(const Request& request,
                                               const std::vector<Device>& devices, Graph&& model) {
  std::vector<Compiled> results;
  Status failure;
  // That a CPU ignores the precision is worth one remark, and none if a GPU heeds it.
  bool remarked = std::ranges::any_of(devices, [](const Device& it) { return it.kind != kCpu; });
  for (const Device& device : devices) {
    Request own = request;
    if (device.kind == kCpu && std::exchange(remarked, true))
      own.options.precision = Precision::kFp32;
    ASSIGN_OR_RETURN(CompileOptions options, OptionsFor(own, device));
    if (&device != devices.data() && !options.dump_dir.empty())
      options.dump_dir /= ArchName(options);
    StatusOr<Compiled> compiled = CompileFor(
        request, &device == &devices.back() ? std::exchange(model, {}) : model.Clone(), options);
    if (compiled.ok()) {
      if (!results.empty()) RETURN_IF_ERROR(CheckSameTypes(results[0].plan, compiled->plan));
      results.push_back(*std::move(compiled));
      continue;
    }
    failure = compiled.status();
    if (!device.gpu || devices.size() == 1) return failure;
    request.remark(Cat("nothing was compiled for ", device.gpu->name, ": ", failure.message()));
  }
  if (results.empty()) return failure;
  return results;
}

StatusOr<std::shared_ptr<const Executable>> LoadOn(const Request& request, const Device& device,
                                                   Plan plan) {
  if (device.kind == kCpu) return CpuExecutable::Load(std::move(plan));
  if (!device.gpu) return InternalError("no plan can be loaded on ", device.kind);
  ASSIGN_OR_RETURN(const auto gpu, Gpu::Open(device.driver, *device.gpu));
  const auto warn = [remark = request.remark](const std::string& text) {
    remark("warning: " + text);
  };
  return GpuExecutable::Load(gpu, std::move(plan), {request.options.cache_dir, warn});
}

}  // namespace detfuse
