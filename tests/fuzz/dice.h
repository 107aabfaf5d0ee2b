// Choices that are the same on every machine.
#pragma once

#include <random>
#include <vector>

namespace detfuse {

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}

  uint64_t Bits() { return random_(); }
  int64_t Below(int64_t limit) { return random_() % limit; }
  bool OneIn(int64_t count) { return Below(count) == 0; }
  float Between(float low, float high) { return low + (high - low) * (Below(1 << 24) * 0x1p-24f); }
  template <class T>
    requires(!std::is_arithmetic_v<T>)
  T Pick(std::initializer_list<T> choices) {
    return Pick<T>(std::vector<T>(choices));
  }
  template <class T = int64_t>
  T Pick(const std::vector<std::type_identity_t<T>>& choices) {
    return choices[Below(choices.size())];
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace detfuse
