// What the caller may ask of the passes.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "runtime/dtype.h"

namespace detfuse {

/// How the fp32 parts of a model are computed.
enum class Precision { kFp32, kTf32, kFp16, kBf16 };

inline constexpr Named<Precision> kPrecisions[] = {{Precision::kFp32, "fp32"},
                                                   {Precision::kTf32, "tf32"},
                                                   {Precision::kFp16, "fp16"},
                                                   {Precision::kBf16, "bf16"}};

/// The type in which anchors read their maps.
inline DType WorkingType(Precision precision) {
  return precision == Precision::kFp16   ? DType::kF16
         : precision == Precision::kBf16 ? DType::kBF16
                                         : DType::kF32;
}

struct PassOptions {
  Precision precision = Precision::kFp32;
  bool fuse = true;
  /// 4-D float inputs and outputs become channels-last and of the working type.
  bool native_edges = false;
  /// Optional rewrites past this count are skipped, so that a faulty one can be found by halving.
  int64_t max_rewrites = std::numeric_limits<int64_t>::max();
  /// Shell patterns for the names of nodes that no optional rule may touch.
  std::vector<std::string> exclude = {};
  /// Names of rules, or single rewrites as `RULE@NODE`.
  std::set<std::string> disable = {};
  /// Shell patterns for the names of nodes that read and give fp32, whatever `precision` says.
  std::vector<std::string> keep_fp32 = {};

  /// Hears of each rewrite, as `RULE@NODE`, before it is made.
  std::function<void(const std::string&)> on_rewrite = nullptr;

  bool limits_rewrites() const { return max_rewrites < std::numeric_limits<int64_t>::max(); }
};

}  // namespace detfuse
