// Prints as JSON what the CPU can do at best: `fma_peak THREADS ISA`.
//
// `fp32` and `int8` are 10^9 operations a second, in multiply-adds that stay in registers. A
// multiply and an add are two. `copy` has the GB/s, read and written, of a copy that touches so
// many bytes.
#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>
#include <vector>

namespace {

constexpr int kChains = 12, kSteps = 2'000'000;
volatile int opaque = 1;

// Defines a function that repeats its last argument, and returns how many operations it did.
#define DETFUSE_SPIN(name, attribute, Vector, operations, ...)       \
  [[gnu::attribute]] double name() {                                 \
    Vector x = {}, sums[kChains] = {};                               \
    x[0] = opaque;                                                   \
    _Pragma("GCC unroll 12") for (auto& sum : sums) sum[0] = opaque; \
    for (int i = 0; i < kSteps; ++i) {                               \
      _Pragma("GCC unroll 12") for (auto& sum : sums) __VA_ARGS__;   \
    }                                                                \
    _Pragma("GCC unroll 12") for (const auto& sum : sums) x += sum;  \
    asm volatile("" : : "m"(x));                                     \
    return 1.0 * kSteps * kChains * (operations);                    \
  }

using Four = float __attribute__((vector_size(16)));
DETFUSE_SPIN(Portable, noinline, Four, 8, sum = sum * x + x)

#ifdef __x86_64__
using Eight = float __attribute__((vector_size(32)));
using Sixteen = float __attribute__((vector_size(64)));
DETFUSE_SPIN(Avx2, target("avx2,fma"), Eight, 16, sum = sum * x + x)
DETFUSE_SPIN(Avx512, target("avx512f"), Sixteen, 32, sum = sum * x + x)

// For the intrinsics of these, GCC would copy each sum in each step.
#define DETFUSE_BYTES(spare)                                                                      \
  asm("vpmaddubsw %1, %1, " spare "; vpmaddwd %1, " spare ", " spare "; vpaddd " spare ", %0, %0" \
      : "+x"(sum)                                                                                 \
      : "x"(x)                                                                                    \
      : "xmm15")
DETFUSE_SPIN(BytesAvx2, target("avx2"), Eight, 64, DETFUSE_BYTES("%%ymm15"))
DETFUSE_SPIN(BytesAvx512, target("avx512bw"), Sixteen, 128, DETFUSE_BYTES("%%zmm15"))
DETFUSE_SPIN(VnniAvx2, target("avxvnni"), Eight, 64,
             asm("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x)))
DETFUSE_SPIN(VnniAvx512, target("avx512vnni"), Sixteen, 128,
             asm("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x)))
#endif

struct Loops {
  double (*fp32)();
  double (*int8)();
};

Loops LoopsFor([[maybe_unused]] std::string_view isa) {
#ifdef __x86_64__
  if (isa == "avx512" && __builtin_cpu_supports("avx512bw"))
    return {Avx512, __builtin_cpu_supports("avx512vnni") ? VnniAvx512 : BytesAvx512};
  if (isa != "portable" && __builtin_cpu_supports("avx2"))
    return {Avx2, isa != "avx2" && __builtin_cpu_supports("avxvnni") ? VnniAvx2 : BytesAvx2};
#endif
  return {Portable, Portable};
}

// The best of many short rounds, in 10^9 a second. `work` takes its thread's number, and returns
// how much it did.
double Rate(int threads, int rounds, const auto& work) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> done(threads);
  double best = 0;
  Clock::time_point start = Clock::now();
  std::barrier round_ends(threads, [&]() noexcept {
    const std::chrono::duration<double> time = Clock::now() - start;
    best = std::max(best, 1e-9 * threads * done[0] / time.count());
    start = Clock::now();
  });
  std::vector<std::thread> workers(threads);
  for (int i = 0; i < threads; ++i) {
    workers[i] = std::thread([&, i] {
      for (int round = 0; round < rounds; ++round) {
        done[i] = work(i);
        round_ends.arrive_and_wait();
      }
    });
  }
  for (std::thread& worker : workers) worker.join();
  return best;
}

double CopyRate(int threads, size_t bytes) {
  const size_t half = bytes / threads / 2, times = std::max<size_t>((size_t{1} << 28) / bytes, 1);
  std::vector<char> memory(bytes, 1);
  return Rate(threads, 12, [&](int thread) {
    char* own = memory.data() + 2 * half * thread;
    for (size_t i = 0; i < times; ++i) {
      std::memcpy(own + half, own, half);
      asm volatile("" : : "r"(own) : "memory");
    }
    return 2.0 * half * times;
  });
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 3 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("usage: fma_peak THREADS portable|avx2|avx512\n", stderr);
    return 2;
  }
  const Loops loops = LoopsFor(argv[2]);
  std::printf(R"({"fp32": %.1f, "int8": %.1f, "copy": {)",
              Rate(threads, 200, [&](int) { return loops.fp32(); }),
              Rate(threads, 200, [&](int) { return loops.int8(); }));
  constexpr size_t kLeast = 1 << 18, kMost = 1 << 28;
  for (size_t bytes = kLeast; bytes <= kMost; bytes *= 4)
    std::printf(R"("%zu": %.1f%s)", bytes, CopyRate(threads, bytes), bytes < kMost ? ", " : "}}\n");
}
