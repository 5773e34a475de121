// The arithmetic: one tile of query rows meets one block of keys, with an online softmax.
//
// Rows lie along the vector lanes, so the softmax needs no step across lanes, and K and V are read one
// broadcast number at a time in the order in which they are stored.
//
// Include this after a vector layer (see isa/), which defines in agentsched's unnamed namespace:
//   Vec                     kLanes floats, with + - * /
//   kTileVectors, kStrip    the register block: kTileVectors x kStrip accumulators
//   load, store             at any alignment
//   splat, fma, max         max(a, b) is b when either is NaN
//   keep_within(x, begin, end, key)    x in lanes where begin <= key < end, and -inf elsewhere
//   split(x, fraction), times_power    x <= 0 as a whole part and a fraction of at most 1/2 either way;
//                                      y * 2^whole, exactly 0 for x = -inf
//   transpose               of kLanes vectors, in place
#pragma once

#include "problem.h"

#define UNROLL _Pragma("GCC unroll 16")

namespace agentsched {
namespace {

constexpr Index kTileRows = kTileVectors * kLanes;
constexpr Index kBlockKeys = 64;
static_assert(kBlockKeys % kStrip == 0);

// The running state of up to kTileRows rows, in a thread's scratch memory.
struct Tile {
  float* q;             // (key_dim, kTileRows), times scale * log2(e)
  float* out;           // (value_dim, kTileRows), not yet divided by `total`
  float* peak;          // (kTileRows) the highest score so far
  float* total;         // (kTileRows) the sum of 2^(score - peak)
  std::int32_t* begin;  // (kTileRows) each row's visible keys
  std::int32_t* end;
  Range seen_by_any, seen_by_all;
  Range rows;
};

// Consecutive keys and their values, as float32 with adjacent dimensions.
struct Block {
  const float* k;  // (keys, key_stride); readable for kStrip keys past the last
  const float* v;  // (keys, value_stride); readable up to a whole number of strips
  Index key_stride, value_stride;
  Range keys;
};

// 2^x for x <= 0. The polynomial is a minimax fit on [-1/2, 1/2], with a relative error of 9.2e-8.
inline Vec power_of_two(Vec x) {
  Vec fraction;
  const Vec whole = split(x, fraction);
  Vec y = fma(splat(0.00132647272f), fraction, splat(0.00967151281f));
  y = fma(y, fraction, splat(0.0555073374f));
  y = fma(y, fraction, splat(0.240222421f));
  y = fma(y, fraction, splat(0.693146978f));
  return times_power(fma(y, fraction, splat(1.0f)), whole);
}

// sums[s][n] = the sum over i of scalars[s * strip_step + i * depth_step] * (vector n of columns[i]).
// Both matrix products are this loop, and nearly all of the time is spent here.
template <int N>
[[gnu::always_inline]] inline void multiply(Vec (&sums)[kStrip][N], const float* columns,
                                            const float* scalars, Index strip_step, Index depth_step,
                                            Index depth) {
  UNROLL for (int s = 0; s < kStrip; ++s) {
    UNROLL for (int n = 0; n < N; ++n) sums[s][n] = splat(0.0f);
  }
  const float* const stop = columns + depth * kTileRows;
  _Pragma("GCC unroll 2") do {
    Vec column[N];
    UNROLL for (int n = 0; n < N; ++n) column[n] = load(columns + n * kLanes);
    UNROLL for (int s = 0; s < kStrip; ++s) {
      const Vec scalar = splat(scalars[s * strip_step]);
      UNROLL for (int n = 0; n < N; ++n) sums[s][n] = fma(scalar, column[n], sums[s][n]);
    }
    columns += kTileRows;
    scalars += depth_step;
  } while (columns != stop);
}

// Fills `scores` (keys, kTileRows), with -inf where a key is hidden, and raises `peak` to the highest.
template <int N>
[[gnu::noinline]] void score(const Tile& tile, const Block& block, Index key_dim, float* scores,
                             float* peak) {
  const float* k = block.k;
  for (Index key = block.keys.begin; key < block.keys.end; key += kStrip) {
    Vec sums[kStrip][N];
    multiply<N>(sums, tile.q, k, block.key_stride, 1, key_dim);
    const bool masked = key < tile.seen_by_all.begin || key + kStrip > tile.seen_by_all.end;
    if (__builtin_expect(masked, false)) {
      UNROLL for (int s = 0; s < kStrip; ++s) {
        UNROLL for (int n = 0; n < N; ++n) {
          sums[s][n] = keep_within(sums[s][n], tile.begin + n * kLanes, tile.end + n * kLanes,
                                   static_cast<std::int32_t>(key + s));
        }
      }
    }
    UNROLL for (int n = 0; n < N; ++n) {
      Vec highest = load(peak + n * kLanes);
      UNROLL for (int s = 0; s < kStrip; ++s) {
        store(scores + s * kTileRows + n * kLanes, sums[s][n]);
        highest = max(highest, sums[s][n]);
      }
      store(peak + n * kLanes, highest);
    }
    k += kStrip * block.key_stride;
    scores += kStrip * kTileRows;
  }
}

// Turns scores into weights relative to the new `peak`. Earlier sums must shrink by `decay` to match.
template <int N>
[[gnu::noinline]] void weigh(const Tile& tile, Index keys, const float* peak, float* scores, float* decay) {
  Vec highest[N], total[N];
  UNROLL for (int n = 0; n < N; ++n) {
    highest[n] = load(peak + n * kLanes);
    total[n] = splat(0.0f);
  }
  for (Index key = 0; key < keys; ++key, scores += kTileRows) {
    UNROLL for (int n = 0; n < N; ++n) {
      const Vec weight = power_of_two(load(scores + n * kLanes) - highest[n]);
      store(scores + n * kLanes, weight);
      total[n] = total[n] + weight;
    }
  }
  UNROLL for (int n = 0; n < N; ++n) {
    const Index lane = n * kLanes;
    const Vec factor = power_of_two(load(tile.peak + lane) - highest[n]);
    store(decay + lane, factor);
    store(tile.total + lane, fma(load(tile.total + lane), factor, total[n]));
    store(tile.peak + lane, highest[n]);
  }
}

// out = out * decay + weights^T v
template <int N>
[[gnu::noinline]] void blend(const Tile& tile, const Block& block, Index value_dim, const float* weights,
                             const float* decay) {
  for (Index dim = 0; dim < value_dim; dim += kStrip) {
    Vec sums[kStrip][N];
    multiply<N>(sums, weights, block.v + dim, 1, block.value_stride, block.keys.end - block.keys.begin);
    float* const out = tile.out + dim * kTileRows;
    UNROLL for (int n = 0; n < N; ++n) {
      const Vec factor = load(decay + n * kLanes);
      UNROLL for (int s = 0; s < kStrip; ++s) {
        float* const at = out + s * kTileRows + n * kLanes;
        store(at, fma(load(at), factor, sums[s][n]));
      }
    }
  }
}

// Adds a block to the tile's state, with as few vectors as hold its rows. A block whose length is no
// multiple of kStrip must be the last that the tile sees, so that the mask hides the keys past its end.
template <int N = kTileVectors>
void absorb(const Problem& problem, const Tile& tile, const Block& block, float* scores) {
  if constexpr (N > 1) {
    if (tile.rows.end - tile.rows.begin <= (N - 1) * kLanes) {
      return absorb<N - 1>(problem, tile, block, scores);
    }
  }
  alignas(64) float peak[N * kLanes], decay[N * kLanes];
  UNROLL for (int n = 0; n < N; ++n) store(peak + n * kLanes, load(tile.peak + n * kLanes));
  score<N>(tile, block, problem.key_dim, scores, peak);
  weigh<N>(tile, block.keys.end - block.keys.begin, peak, scores, decay);
  blend<N>(tile, block, problem.value_dim, scores, decay);
}

}  // namespace
}  // namespace agentsched
