// Prints the GFLOP/s of fp32 multiply-adds that stay in registers: `fma_peak THREADS`.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains = 12, kSteps = 20'000'000;
using Vector = float __attribute__((vector_size(4 * kLanes)));

volatile float opaque = 0.5f;

void Spin() {
  const Vector factor = Vector{} + opaque;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  Vector all = {};
  for (const Vector& sum : sums) all += sum;
  asm volatile("" : : "m"(all));
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::atoi(argv[1]) : 1;
  double best = 0;
  for (int round = 0; round < 10; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers(threads);
    for (std::thread& worker : workers) worker = std::thread(Spin);
    for (std::thread& worker : workers) worker.join();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2e-9 * threads * kSteps * kChains * kLanes / time.count());
  }
  std::printf("%.1f\n", best);
}
