// The vector layer for any CPU, in GCC's and Clang's generic vectors. tile.h says what a layer provides.
#include <cstdint>
#include <cstring>

namespace agentsched {
namespace {

constexpr int kLanes = 4, kTileVectors = 2, kStrip = 4;  // leaves room for the products where FMA is missing
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

inline Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
inline void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }
inline Vec splat(float x) { return x - Vec{}; }
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

inline Vec keep_within(Vec x, const std::int32_t* begin, const std::int32_t* end, std::int32_t key) {
  Ints begins, ends;
  std::memcpy(&begins, begin, sizeof begins);
  std::memcpy(&ends, end, sizeof ends);
  return ((begins <= key) & (ends > key)) ? x : splat(-__builtin_inff());
}

// The same rounding trick as in avx2.cpp.
inline Vec split(Vec x, Vec& fraction) {
  const Vec shifter = splat(12582912.0f + 127.0f);
  x = max(splat(-127.0f), x);
  const Vec whole = x + shifter;
  fraction = x - (whole - shifter);
  return whole;
}

inline Vec times_power(Vec y, Vec whole) { return y * (Vec)((Bits)whole << 23); }

inline void transpose(Vec (&rows)[kLanes]) {
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < i; ++j) {
      const float below = rows[i][j];
      rows[i][j] = rows[j][i];
      rows[j][i] = below;
    }
  }
}

}  // namespace
}  // namespace agentsched

#include "task.h"

constexpr agentsched::Kernel agentsched::kPortable = make_kernel("portable");
