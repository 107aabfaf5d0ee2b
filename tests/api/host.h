// A host for the tests of the public interface, with the simulator as its driver.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <detfuse/detfuse.hpp>

// The Driver API's handles are pointers, and its results are 0 on success.
extern "C" {
int cuInit(unsigned);
int cuCtxCreate_v2(void**, unsigned, int);
int cuCtxDestroy_v2(void*);
int cuCtxGetCurrent(void**);
int cuCtxSetCurrent(void*);
int cuDevicePrimaryCtxRetain(void**, int);
int cuDevicePrimaryCtxRelease_v2(int);
int cuDevicePrimaryCtxGetState(int, unsigned*, int*);
int cuMemAlloc_v2(void**, size_t);
int cuMemFree_v2(void*);
int cuMemGetInfo_v2(size_t*, size_t*);
int cuMemcpyHtoDAsync_v2(void*, const void*, size_t, void*);
int cuMemcpyDtoHAsync_v2(void*, const void*, size_t, void*);
int cuStreamCreate(void**, unsigned);
int cuStreamSynchronize(void*);
int cuStreamBeginCapture_v2(void*, int);
int cuStreamEndCapture(void*, void**);
int cuGraphInstantiateWithFlags(void**, void*, uint64_t);
int cuGraphLaunch(void*, void*);
}

inline void Cu(int result) {
  if (result != 0) throw std::runtime_error("CUDA error " + std::to_string(result));
}

/// Makes detfuse open the simulator, with an sm_80 and an sm_90.
inline void UseSimulator() {
  Dl_info simulator;
  dladdr(dlsym(RTLD_DEFAULT, "cuInit"), &simulator);
  setenv("DETFUSE_CUDA_DRIVER", simulator.dli_fname, 1);
  setenv("DETFUSE_SIM_DEVICES", "80,90", 1);
  Cu(cuInit(0));
}

/// Two kernels with workspace between them. On a map of `v`s every result is `v * 4.5`.
inline constexpr char kModel[] = R"(graph @g(%x: f32[1,8,h,w]) {
  %w = constant 0.0625 : f32[8,8,3,3]  %y = conv(%x, %w)
  return %y })";

inline constexpr DLDataType kF32 = {kDLFloat, 32, 1};

/// The tensors of one run of that model, on the host or, once uploaded, in the current context.
struct Call {
  Call(int side, float value)
      : x(size_t{8} * side * side, value),
        y(size_t{8} * (side - 2) * (side - 2), -1),
        x_shape{1, 8, side, side},
        y_shape{1, 8, side - 2, side - 2},
        expected(y.size(), value * 4.5f) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// `skew` floats misalign both.
  void Upload(int device, void* stream, int skew = 0) {
    for (auto [tensor, values] : {std::pair(inputs.data(), &x), std::pair(outputs.data(), &y)}) {
      Cu(cuMemAlloc_v2(&tensor->data, (values->size() + skew) * sizeof(float)));
      tensor->byte_offset = skew * sizeof(float);
      tensor->device = {kDLCUDA, device};
      Cu(cuMemcpyHtoDAsync_v2(Start(*tensor), values->data(), values->size() * sizeof(float),
                              stream));
    }
  }
  const std::vector<float>& Download(void* stream) {
    Cu(cuMemcpyDtoHAsync_v2(y.data(), Start(outputs[0]), y.size() * sizeof(float), stream));
    Cu(cuStreamSynchronize(stream));
    return y;
  }
  void Free() {
    for (const DLTensor& tensor : {inputs[0], outputs[0]}) Cu(cuMemFree_v2(tensor.data));
  }
  void RunOn(detfuse::Execution& execution) const { execution.Run(inputs, outputs); }
  static char* Start(const DLTensor& tensor) {
    return static_cast<char*>(tensor.data) + tensor.byte_offset;
  }

  std::vector<float> x, y;
  std::vector<int64_t> x_shape, y_shape;
  std::vector<float> expected;
  detfuse::Tensors inputs = {{x.data(), {kDLCPU, 0}, 4, kF32, x_shape.data(), nullptr, 0}};
  detfuse::Tensors outputs = {{y.data(), {kDLCPU, 0}, 4, kF32, y_shape.data(), nullptr, 0}};
};

/// A context of the host's own, current on this thread, with a non-blocking stream.
struct Context {
  explicit Context(int device = 0) {
    Cu(cuCtxCreate_v2(&handle, 0, device));
    Cu(cuStreamCreate(&stream, 1));
    options.stream = stream;
  }
  ~Context() { cuCtxDestroy_v2(handle); }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  void *handle = nullptr, *stream = nullptr;
  detfuse::ExecutionOptions options;
};

/// The message of the error that `call` throws.
template <class F>
std::string ErrorOf(const F& call) try {
  call();
  return "OK";
} catch (const detfuse::Error& error) {
  return error.what();
}
