// A tile of query rows meets a block of keys: two matrix products, blocked in registers, around a softmax.
//
// Rows (one query of one head) lie along the vector lanes, so the softmax needs no step across lanes. The
// heads of a KV group take turns in a tile, and share each loaded key.
#pragma once

#include "softmax.h"

namespace agentsched {
namespace {

// How far ahead, in floats, a product asks for the packed keys and values. The first tile finds them in L3.
constexpr Index kAhead = 256;

// sums[s][n] += the sum over i < kSteps of scalars[s * kAcross + i * kAlong] * (vector n of columns[i])
template <int kAcross, int kAlong, int N>
[[gnu::always_inline]] inline void multiply_steps(Vec (&sums)[kStrip][N], const float* columns,
                                                  const float* scalars) {
  UNROLL for (int i = 0; i < kSteps; ++i) {
    Vec column[N];
    UNROLL for (int n = 0; n < N; ++n)
      column[n] = load(columns + i * kTileRows + n * kLanes);
    UNROLL for (int s = 0; s < kStrip; ++s) {
      const Vec scalar = splat(scalars[s * kAcross + i * kAlong]);
      UNROLL for (int n = 0; n < N; ++n)
        sums[s][n] = fma(scalar, column[n], sums[s][n]);
    }
  }
}

// Both matrix products are this loop, and nearly all of the time is spent here.
template <int kAcross, int kAlong, int N>
[[gnu::always_inline]] inline void multiply(Vec (&sums)[kStrip][N], const float* columns,
                                            const float* scalars, Index depth) {
  UNROLL for (int s = 0; s < kStrip; ++s) {
    UNROLL for (int n = 0; n < N; ++n)
      sums[s][n] = splat(0.0f);
  }
  const float* const stop = columns + depth * kTileRows;
  do {
    UNROLL for (int i = 0; i < kSteps * kStrip; i += kLineFloats)
      __builtin_prefetch(scalars + kAhead + i);
    multiply_steps<kAcross, kAlong>(sums, columns, scalars);
    columns += kSteps * kTileRows;
    scalars += kSteps * kStrip;
  } while (columns < stop);
}

// scores (keys, kTileRows) = k q
template <int N>
[[gnu::noinline]] void score(const float* q, const Block& block, Index key_dim, float* scores,
                             Prefetches& ahead) {
  const Index strips = (block.keys.end - block.keys.begin) / kStrip;
  const Index share = ahead.count ? (ahead.count + strips - 1) / strips : 0;
  const Prefetches::Row *next_row = ahead.rows, *const last_row = next_row + ahead.count;
  ahead.count = 0;
  const Index step = kStrip * block.key_floats;
  const float* const stop = scores + (block.keys.end - block.keys.begin) * kTileRows;
  for (const float* k = block.k; scores < stop; k += step, scores += kStrip * kTileRows) {
    for (Index i = 0; i < share && next_row < last_row; ++i, ++next_row) {
      for (Index byte = 0; byte < next_row->bytes; byte += 4 * kLineFloats)
        __builtin_prefetch(next_row->start + byte, 0, 2);
    }
    Vec sums[kStrip][N];
    multiply<kSteps, 1>(sums, q, k, key_dim);
    UNROLL for (int s = 0; s < kStrip; ++s) {
      UNROLL for (int n = 0; n < N; ++n)
        store(scores + s * kTileRows + n * kLanes, sums[s][n]);
    }
  }
}

// Only the keys at the edges of what the rows see need the mask.
template <int N>
void score_visible(const Tile& tile, const Block& block, Index key_dim, float* scores, Prefetches& ahead) {
  score<N>(tile.q, block, key_dim, scores, ahead);
  const auto [begin, end] = block.keys;
  const Index early = smaller(tile.seen_by_all.begin, end), late = larger(tile.seen_by_all.end, begin);
  if (begin < early) hide<N>(tile, {begin, early}, scores);
  if (late < end) hide<N>(tile, {late, end}, scores + (late - begin) * kTileRows);
}

// out += v^T weights
template <int N>
[[gnu::noinline]] void blend(float* out, const Block& block, Index value_dim, const float* weights) {
  const Index step = block.value_step, keys = block.keys.end - block.keys.begin;
  const float* const stop = out + value_dim * kTileRows;
  for (const float* v = block.v; out < stop; v += step, out += kStrip * kTileRows) {
    Vec sums[kStrip][N];
    multiply<1, kStrip>(sums, weights, v, keys);
    UNROLL for (int s = 0; s < kStrip; ++s) {
      UNROLL for (int n = 0; n < N; ++n) {
        float* const at = out + s * kTileRows + n * kLanes;
        store(at, load(at) + sums[s][n]);
      }
    }
  }
}

// Adds whole strips of keys to the tile's state, with as few vectors as hold its rows.
template <int N = kTileVectors>
void absorb(const Problem& problem, Tile& tile, const Block& block, float* scores, Prefetches& ahead) {
  if constexpr (N > 1) {
    if (tile.rows.end - tile.rows.begin <= (N - 1) * kLanes) {
      return absorb<N - 1>(problem, tile, block, scores, ahead);
    }
  }
  const Index keys = block.keys.end - block.keys.begin;
  score_visible<N>(tile, block, problem.key_dim, scores, ahead);
  // Lazy rescaling costs a second product when it fails, so a tile stops after one failure. The weights are
  // the same either way.
  const bool lazy = problem.techniques.lazy_rescaling && !tile.outgrown && has_bases<N>(tile);
  if (!lazy || !weigh_all<N>(problem, tile, scores, keys, false)) {
    if (lazy) {
      tile.outgrown = true;
      score_visible<N>(tile, block, problem.key_dim, scores, ahead);
    }
    for (Index lane = 0; lane < N * kLanes; lane += kLanes) rebase(problem, tile, lane, scores + lane, keys);
    weigh_all<N>(problem, tile, scores, keys, true);
  }
  blend<N>(tile.out, block, problem.value_dim, scores);
}

}  // namespace
}  // namespace agentsched
