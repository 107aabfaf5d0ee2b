// `threads MODEL.dfa`: eight threads share one plan of `kModel`, on two GPUs. It is built with
// ThreadSanitizer, and prints the number of right results.
#include <atomic>
#include <cstdio>
#include <thread>

#include "tests/api/host.h"

int main(int, char** argv) try {
  UseSimulator();
  const detfuse::Plan plan = detfuse::Plan::Load(argv[1]);
  std::atomic<int> right = 0;
  const auto serve = [&](int device) {
    void *context = nullptr, *stream = nullptr;
    Cu(cuDevicePrimaryCtxRetain(&context, device));
    Cu(cuCtxSetCurrent(context));
    Cu(cuStreamCreate(&stream, 1));
    detfuse::ExecutionOptions options;
    options.stream = stream;
    for (int round = 0; round < 3; ++round) {
      detfuse::Execution execution(plan, options);
      for (const int side : {5, 12, 30}) {
        Call call(side, static_cast<float>(round + 1));
        call.Upload(device, stream);
        call.RunOn(execution);
        right += call.Download(stream) == call.expected &&
                 plan.OutputShape(call.inputs, 0) == call.y_shape;
        call.Free();
      }
    }
  };
  {
    std::vector<std::jthread> threads(8);
    for (int i = 0; i < 8; ++i) threads[i] = std::jthread(serve, i % 2);
  }
  std::printf("%d\n", right.load());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
