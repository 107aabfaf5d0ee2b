// `host_overhead MODEL.dfa...` times the runtime library against a driver that does nothing. The
// artifacts must have a plan for sm_80. Symbolic extents are 100.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <detfuse/detfuse.hpp>
#include <filesystem>

namespace {

template <class Body>
double MedianMicroseconds(int samples, int calls, const Body& body) {
  std::vector<double> times(samples);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) body();
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[samples / 2] / calls;
}

// Device tensors in their ports' layouts, at made-up addresses.
struct Call {
  explicit Call(const detfuse::Plan& plan) {
    for (size_t i = 0; i < plan.input_count(); ++i) {
      const detfuse_port& port = *plan.input(i);
      std::vector<int64_t> shape(port.shape, port.shape + port.rank);
      std::ranges::replace(shape, -1, 100);
      inputs.push_back(Make(port, shape));
    }
    for (size_t i = 0; i < plan.output_count(); ++i)
      outputs.push_back(Make(*plan.output(i), plan.OutputShape(inputs, i)));
  }

  DLTensor Make(const detfuse_port& port, const std::vector<int64_t>& s) {
    int64_t* shape = arrays.emplace_back(s).data();
    int64_t* strides = nullptr;
    if (port.channels_last)
      strides = arrays.emplace_back(std::vector<int64_t>{s[1] * s[2] * s[3], 1, s[1] * s[3], s[1]})
                    .data();
    return {reinterpret_cast<void*>(arrays.size() << 32),
            {kDLCUDA, 0},
            port.rank,
            port.dtype,
            shape,
            strides,
            0};
  }

  std::vector<std::vector<int64_t>> arrays;
  detfuse::Tensors inputs, outputs;
};

void Measure(const char* path) {
  const double load = MedianMicroseconds(
      21, 1, [&] { const detfuse::Execution execution(detfuse::Plan::Load(path)); });
  const detfuse::Plan plan = detfuse::Plan::Load(path);
  const std::string text = plan.Explain(), first = text.substr(0, text.find("\nKernels for"));
  int kernels = 0;
  for (size_t at = 0; (at = first.find("  (lanes ", at + 1)) != std::string::npos;) ++kernels;
  detfuse::Execution execution(plan);
  Call call(plan);
  const auto run = [&] { execution.Run(call.inputs, call.outputs); };
  const double same = MedianMicroseconds(101, 100, run);
  const double moved = MedianMicroseconds(101, 100, [&] {
    for (detfuse::Tensors* tensors : {&call.inputs, &call.outputs}) {
      for (DLTensor& tensor : *tensors) tensor.byte_offset ^= 256;
    }
    run();
  });
  std::printf("| %s | %d | %.1f | %.2f | %.2f |\n", path, kernels, load / 1000, same / kernels,
              moved / kernels);
}

}  // namespace

int main(int argc, char** argv) try {
  const auto driver =
      std::filesystem::canonical("/proc/self/exe").replace_filename("libnull_driver.so");
  setenv("DETFUSE_CUDA_DRIVER", driver.c_str(), 1);
  std::puts(
      "| Artifact | Kernels | Load, ms | Same tensors, µs a kernel | New addresses, µs a kernel |");
  std::puts("|---|---|---|---|---|");
  std::for_each(argv + 1, argv + argc, Measure);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
