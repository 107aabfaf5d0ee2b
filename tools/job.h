// What the verbs share: the device that the flags name, the input files, and compiling for them.
#pragma once

#include <iostream>

#include "runtime/gpu.h"
#include "tools/commands.h"

namespace detfuse {

/// A remark on standard error.
template <class... Parts>
void Note(const Parts&... parts) {
  std::cerr << Cat("detfuse: ", parts..., "\n");
}

struct Device {
  std::string kind;  // `cuda`, `sim` or `ref`.
  Driver driver;     // These two are not set for `ref`.
  GpuInfo gpu;
};

/// `auto` takes a GPU if there is one, else `ref`, and then says so.
StatusOr<Device> ChooseDevice(const Flags& flags);

/// For verbs that run nothing: `--arch`, else the device's, else sm_80.
StatusOr<std::vector<int>> ChooseArchs(const Flags& flags);

/// Also notes a missing NVRTC or a cache that cannot be written.
StatusOr<Compiled> CompileFor(const Graph& model, CompileOptions options, int arch,
                              int driver_version = 0);

/// What the flags ask of the model's file. `inputs` tell the types that the file does not.
LoadOptions LoadOptionsOf(const Flags& flags, const NamedTensors& inputs = {});
/// Also checks `--exclude` and `--disable`, which a verb that runs no pass would overlook.
StatusOr<Graph> Load(const Flags& flags, const NamedTensors& inputs = {},
                     std::vector<Refusal>* refusals = nullptr);

StatusOr<NamedTensors> ReadInputs(const Flags& flags);

/// `inputs` as the plan takes them. Under `--native-edges` the host converts the maps.
StatusOr<std::vector<Tensor>> ToPlanInputs(const Flags& flags, const Graph& model, const Plan& plan,
                                           std::vector<Tensor> inputs);

}  // namespace detfuse
