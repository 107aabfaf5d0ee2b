// Seeded test data that is the same on every machine.
#pragma once

#include <cmath>

#include "runtime/tensor.h"

namespace detfuse {

/// Fills a host tensor uniformly from [low, high), in row-major order. Integers round down.
/// `.dfir` files depend on this exact sequence (SplitMix64, 24 bits an element).
inline void FillRandom(const Tensor& tensor, uint64_t seed, float low, float high) {
  VisitDType(tensor.dtype, [&]<class T>(T) {
    ForEachIndex(tensor.shape, [&](const Ints& index) {
      uint64_t bits = seed += 0x9e3779b97f4a7c15;
      bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
      bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
      const float value = low + (high - low) * (static_cast<float>(bits >> 40) * 0x1p-24f);
      T& element = tensor.at<T>(index);
      if constexpr (std::is_integral_v<T>) {
        element = std::lrint(std::floor(value));
      } else {
        element = T(value);
      }
    });
  });
}

}  // namespace detfuse
