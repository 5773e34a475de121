// The AVX-512 intrinsics that isa/avx512.cpp uses, lane by lane after Intel's manual, for CPUs that lack them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = std::int32_t __attribute__((vector_size(64)));
using __m256i = _Float16 __attribute__((vector_size(32)));
using __mmask16 = std::uint16_t;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_NO_EXC = 8;

#define LANES(Type, value)                     \
  Type result{};                               \
  for (int i = 0; i < 16; ++i) result[i] = value; \
  return result
#define MASK(value)                                        \
  __mmask16 result = 0;                                    \
  for (int i = 0; i < 16; ++i) result |= bool(value) << i; \
  return result

template <typename T>
T read_vector(const void* from) {
  T result;
  std::memcpy(&result, from, sizeof result);
  return result;
}

inline __m512 _mm512_loadu_ps(const void* from) { return read_vector<__m512>(from); }
inline __m512i _mm512_loadu_si512(const void* from) { return read_vector<__m512i>(from); }
inline __m256i _mm256_loadu_si256(const void* from) { return read_vector<__m256i>(from); }
inline void _mm512_storeu_ps(void* to, __m512 x) { std::memcpy(to, &x, sizeof x); }
inline void _mm256_storeu_si256(void* to, __m256i x) { std::memcpy(to, &x, sizeof x); }
inline __m512 _mm512_set1_ps(float x) { LANES(__m512, x); }
inline __m512i _mm512_set1_epi32(int x) { LANES(__m512i, x); }
#define _mm512_setr_epi32(...) (__m512i{__VA_ARGS__})
inline __m512i _mm512_add_epi32(__m512i a, __m512i b) { return a + b; }
inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { return a * b + c; }
inline __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }
inline __m512 _mm512_cvtph_ps(__m256i x) { LANES(__m512, x[i]); }
inline __m256i _mm512_cvtps_ph(__m512 x, int) { LANES(__m256i, static_cast<_Float16>(x[i])); }
inline __mmask16 _mm512_cmpge_epi32_mask(__m512i a, __m512i b) { MASK(a[i] >= b[i]); }
inline __mmask16 _mm512_mask_cmplt_epi32_mask(__mmask16 k, __m512i a, __m512i b) { MASK(k >> i & a[i] < b[i]); }
inline __m512 _mm512_mask_mov_ps(__m512 a, __mmask16 k, __m512 b) { LANES(__m512, k >> i & 1 ? b[i] : a[i]); }
inline __m512 _mm512_permutex2var_ps(__m512 a, __m512i at, __m512 b) {
  LANES(__m512, (at[i] & 16 ? b : a)[at[i] & 15]);
}
inline __m512 _mm512_reduce_ps(__m512 x, int) {
  LANES(__m512, std::isinf(x[i]) ? 0.0f : x[i] - std::nearbyint(x[i]));
}
inline __m512 _mm512_scalef_ps(__m512 x, __m512 power) {
  LANES(__m512, static_cast<float>(x[i] * std::exp2(static_cast<double>(std::floor(power[i])))));
}
