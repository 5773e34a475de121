// The online softmax of a tile of N vectors of rows, on a block's scores (keys, kTileRows).
//
// The usual one subtracts each row's highest score so far, and rescales its sums after every block. Any base
// near the highest serves as well, so here a row keeps its base until a score passes it by kHeadroom.
//
// Computing the exponentials between a product's steps, or in two passes, measured slower.
#pragma once

#include "layer.h"

namespace agentsched {
namespace {

constexpr float kHeadroom = 16;
constexpr float kLargeBase = 1 << 20;  // `split` cannot take much more

using Mask = decltype(Vec{} < Vec{});

inline bool any(Mask mask) {
  std::int32_t found = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    found |= mask[lane];
  return found;
}

inline Mask is_large(Vec base) { return max(base, -base) > splat(kLargeBase); }
inline Mask outgrows(Vec score, Vec base) { return score - base > splat(kHeadroom); }

inline Vec nearest_whole(Vec x) {
  const Vec shifter = x < 0 ? splat(-0x1p23f) : splat(0x1p23f);
  return max(x, -x) < splat(0x1p23f) ? x + shifter - shifter : x;
}

// 754 * 2^f on [-1/2, 1/2]: a minimax fit with a relative error of 9.2e-8, divided by its first coefficient.
// The softmax cancels the factor, which saves a multiplication.
inline Vec scaled_power(Vec f) {
  const Vec square = f * f;
  const Vec high = f + splat(7.29115093f), middle = fma(f, splat(41.845819f), splat(181.098652f));
  return fma(fma(high, square, middle), square, fma(f, splat(522.548988f), splat(753.879055f)));
}
constexpr float kPowerScale = 10;  // about log2(754)

// Sets the scores of hidden keys to -inf.
template <int N>
[[gnu::noinline]] void hide(const Tile& tile, Range keys, float* scores) {
  for (Index key = keys.begin; key < keys.end; ++key, scores += kTileRows) {
    UNROLL for (int lane = 0; lane < N * kLanes; lane += kLanes) {
      const auto position = static_cast<std::int32_t>(key);
      store(scores + lane, keep_within(load(scores + lane), tile.begin + lane, tile.end + lane, position));
    }
  }
}

// Raises the base of each row that these scores outgrow, and shrinks its sums to match. A large base is
// subtracted from the scores here.
[[gnu::noinline]] void rebase(const Problem& problem, const Tile& tile, Index lane, float* scores,
                              Index keys) {
  float* const stop = scores + keys * kTileRows;
  const Vec before = load(tile.base + lane);
  Vec highest = before;
  for (const float* at = scores; at < stop; at += 4 * kTileRows) {
    highest = max(highest, max(max(load(at), load(at + kTileRows)),
                               max(load(at + 2 * kTileRows), load(at + 3 * kTileRows))));
  }
  const Mask raised = problem.techniques.lazy_rescaling ? outgrows(highest, before) : highest > before;
  const Vec base = raised ? nearest_whole(highest) : before;
  store(tile.base + lane, base);
  if (any((base > before) & (load(tile.total + lane) != 0))) {
    Vec fraction;
    const Vec decay = times_power(splat(1.0f), split(before - base, splat(0.0f), fraction));
    store(tile.total + lane, load(tile.total + lane) * decay);
    float* const sums = tile.out + lane;
    for (Index dim = 0; dim < problem.value_dim; ++dim) {
      store(sums + dim * kTileRows, load(sums + dim * kTileRows) * decay);
    }
  }
  if (any(is_large(base))) {
    const Vec offset = is_large(base) ? base : splat(0.0f);
    for (float* at = scores; at < stop; at += kTileRows) store(at, load(at) - offset);
  }
}

// Turns one vector's scores into weights. Returns their sum, which is of no use if `highest` outgrows the
// base.
[[gnu::always_inline]] inline Vec weigh(Vec base, float* scores, Index keys, Vec& highest) {
  constexpr int kChains = 4;
  base += splat(kPowerScale);
  Vec total = splat(0.0f), whole[kChains], fraction[kChains];
  const auto start = [&](int i, const float* from) {
    const Vec score = load(from + i * kTileRows);
    highest = max(highest, score);
    whole[i] = split(score, base, fraction[i]);
  };
  const auto finish = [&](int i, float* to) {
    const Vec weight = times_power(scaled_power(fraction[i]), whole[i]);
    store(to + i * kTileRows, weight);
    total += weight;
  };
  // An exponential is a long chain, so the next ones start before these are finished.
  UNROLL for (int i = 0; i < kChains; ++i)
    start(i, scores);
  for (float* const last = scores + (keys - kChains) * kTileRows; scores < last;
       scores += kChains * kTileRows) {
    UNROLL for (int i = 0; i < kChains; ++i)
      finish(i, scores), start(i, scores + kChains * kTileRows);
  }
  UNROLL for (int i = 0; i < kChains; ++i)
    finish(i, scores);
  return total;
}

[[gnu::noinline]] Vec weigh_by_library(Vec base, float* scores, Index keys, Vec& highest) {
  Vec total = splat(0.0f);
  for (Index key = 0; key < keys; ++key, scores += kTileRows) {
    highest = max(highest, load(scores));
    for (int lane = 0; lane < kLanes; ++lane) scores[lane] = __builtin_exp2f(scores[lane] - base[lane]);
    total += load(scores);
  }
  return total;
}

// Turns scores into weights, and adds them to the tile's total. With `rebased`, `rebase` has seen the scores.
// Without, it assumes that no row outgrows its base. If one does, the scores are lost, and it returns
// false.
template <int N>
[[gnu::noinline]] bool weigh_all(const Problem& problem, const Tile& tile, float* scores, Index keys,
                                 bool rebased) {
  Vec totals[N];
  Mask outgrown{};
  for (int n = 0; n < N; ++n) {
    Vec base = load(tile.base + n * kLanes);
    base = is_large(base) ? splat(0.0f) : base;
    Vec highest = base;
    if (problem.techniques.fast_exponential) {
      totals[n] = weigh(base, scores + n * kLanes, keys, highest);
    } else {
      Vec found = base;
      totals[n] = weigh_by_library(base, scores + n * kLanes, keys, found);
      highest = found;
    }
    outgrown |= outgrows(highest, base);
  }
  if (!rebased && any(outgrown)) return false;
  for (int n = 0; n < N; ++n) store(tile.total + n * kLanes, load(tile.total + n * kLanes) + totals[n]);
  return true;
}

// Whether lazy rescaling may be tried. A row that has seen no key yet has a large base.
template <int N>
bool has_bases(const Tile& tile) {
  Mask large{};
  UNROLL for (int n = 0; n < N; ++n)
    large |= is_large(load(tile.base + n * kLanes));
  return !any(large);
}

}  // namespace
}  // namespace agentsched
