// `capture blur.dfir` runs a model on the host's own stream and buffers, inside its own CUDA graph.
#include <cuda.h>

#include <cstdio>
#include <detfuse/detfuse.hpp>

namespace {

void Check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

void* Allocate(size_t bytes) {
  CUdeviceptr address = 0;
  Check(cuMemAlloc(&address, bytes));
  return reinterpret_cast<void*>(address);
}

template <class T>
DLTensor Upload(const std::vector<T>& values, std::vector<int64_t>& shape, CUstream stream) {
  void* data = Allocate(values.size() * sizeof(T));
  Check(cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(data), values.data(),
                          values.size() * sizeof(T), stream));
  const DLDataType type = {std::is_integral_v<T> ? kDLInt : kDLFloat, 8 * sizeof(T), 1};
  return {data, {kDLCUDA, 0}, static_cast<int>(shape.size()), type, shape.data(), nullptr, 0};
}

}  // namespace

int main(int argc, char** argv) try {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  Check(cuInit(0));
  Check(cuDevicePrimaryCtxRetain(&context, 0));
  Check(cuCtxSetCurrent(context));
  Check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

  detfuse::CompileOptions how;
  how.precision = DETFUSE_FP16;
  const detfuse::Plan plan = detfuse::Graph::Load(argc > 1 ? argv[1] : "blur.dfir").Compile(how);
  detfuse::ExecutionOptions where;
  where.stream = stream;
  detfuse::Execution execution(plan, where);

  std::vector<int64_t> map_shape = {1, 8, 16, 16}, box_shape = {1, 4}, batch_shape = {1};
  const detfuse::Tensors inputs = {Upload(std::vector<float>(8 * 16 * 16, 1), map_shape, stream),
                                   Upload<float>({2, 2, 9, 12}, box_shape, stream),
                                   Upload<int64_t>({0}, batch_shape, stream)};
  std::vector<int64_t> shape = plan.OutputShape(inputs, 0);
  std::vector<float> pooled(shape[0] * shape[1] * shape[2] * shape[3]);
  const DLTensor output = Upload(pooled, shape, stream);
  const size_t bytes = plan.WorkspaceSize(inputs);
  execution.SetWorkspace(Allocate(bytes), bytes);

  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  Check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  execution.Run(inputs, {output});
  Check(cuStreamEndCapture(stream, &graph));
  Check(cuGraphInstantiate(&replay, graph, 0));
  for (int frame = 0; frame < 3; ++frame) Check(cuGraphLaunch(replay, stream));

  Check(cuMemcpyDtoHAsync(pooled.data(), reinterpret_cast<CUdeviceptr>(output.data),
                          pooled.size() * sizeof(float), stream));
  Check(cuStreamSynchronize(stream));
  std::printf("pooled %.2f\n", pooled[0]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
