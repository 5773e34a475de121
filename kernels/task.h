// One task: its tiles stay in L2 while the keys go past, and each block of keys serves them all from L1.
// Include this after a vector layer, and export `make_kernel`'s result.
#pragma once

#include <cfloat>

#include "packing.h"

namespace agentsched {
namespace {

inline Index whole_lines(Index floats) { return (floats + kLineFloats - 1) / kLineFloats * kLineFloats; }

// An odd number of cache lines, so that the rows of a block spread over all of L1's sets.
inline Index block_stride(Index dims) { return whole_lines(dims) | kLineFloats; }

// Where things lie in a thread's scratch memory, counted in floats. Scores come first.
struct Layout {
  Index key_stride, value_stride;
  Index k, v, first_tile, tile_floats;

  explicit Layout(const Problem& problem)
      : key_stride(block_stride(problem.key_dim)),
        value_stride(block_stride(problem.value_dim)),
        k(kBlockKeys * kTileRows),
        v(k + (kBlockKeys + kStrip) * key_stride),
        first_tile(v + kBlockKeys * value_stride),
        tile_floats(whole_lines((whole_lines(problem.key_dim) + whole_lines(problem.value_dim) + 4) *
                                kTileRows)) {}
};

Index scratch_floats(const Problem& problem, Index tiles) {
  const Layout layout(problem);
  return layout.first_tile + tiles * layout.tile_floats;
}

// Gives a tile its memory, its queries and its mask.
Tile open_tile(const Problem& problem, const Task& task, Range rows, float* memory) {
  const Sequence& sequence = *task.sequence;
  Tile tile;
  tile.rows = rows;
  tile.q = memory;
  tile.out = tile.q + whole_lines(problem.key_dim) * kTileRows;
  tile.total = tile.out + whole_lines(problem.value_dim) * kTileRows;
  tile.peak = tile.total + kTileRows;
  tile.begin = reinterpret_cast<std::int32_t*>(tile.peak + kTileRows);
  tile.end = tile.begin + kTileRows;

  for (float* at = tile.out; at < tile.peak; at += kLanes) store(at, splat(0.0f));  // out and total
  for (Index lane = 0; lane < kTileRows; ++lane) {
    const Range keys = visible_keys(problem, sequence, smaller(rows.begin + lane, rows.end - 1));
    tile.begin[lane] = static_cast<std::int32_t>(keys.begin);
    tile.end[lane] = static_cast<std::int32_t>(keys.end);
    // Finite, because a window can hide a whole block from a row, and -inf minus -inf is NaN.
    tile.peak[lane] = -FLT_MAX;
  }
  tile.seen_by_any = {tile.begin[0], tile.end[kTileRows - 1]};
  tile.seen_by_all = {tile.begin[kTileRows - 1], tile.end[0]};
  pack_queries(problem, task, tile);
  return tile;
}

// The part of a block that a tile sees, which may be nothing. It starts on a strip of the block.
inline Block clip(Block block, Range seen) {
  const Index skipped = smaller(larger(seen.begin - block.keys.begin, 0), kBlockKeys) / kStrip * kStrip;
  block.k += skipped * block.key_stride;
  block.v += skipped * block.value_stride;
  block.keys = {block.keys.begin + skipped, smaller(block.keys.end, seen.end)};
  return block;
}

void run_task(const Problem& problem, const Task& task, float* scratch) {
  const Sequence& sequence = *task.sequence;
  const Layout layout(problem);
  float* const k = scratch + layout.k;
  float* const v = scratch + layout.v;

  Tile tiles[kMaxTaskTiles];
  Index count = 0;
  for (Index row = task.rows.begin; row < task.rows.end; row += kTileRows, ++count) {
    tiles[count] = open_tile(problem, task, {row, smaller(row + kTileRows, task.rows.end)},
                             scratch + layout.first_tile + count * layout.tile_floats);
  }

  const Range seen = visible_keys(problem, sequence, task.rows);
  const Index share = (kBlockKeys + count - 1) / count;  // of the next block, prefetched by each tile
  for (Index key = seen.begin; key < seen.end; key += kBlockKeys) {
    const Range keys{key, smaller(key + kBlockKeys, seen.end)};
    pack_keys(sequence.k, task.kv_head, keys, problem.key_dim, k, layout.key_stride);
    pack_keys(sequence.v, task.kv_head, keys, problem.value_dim, v, layout.value_stride);
    for (Index t = 0; t < count; ++t) {
      const Range next{keys.end + t * share, smaller(keys.end + (t + 1) * share, seen.end)};
      prefetch_keys(sequence.k, task.kv_head, next, problem.key_dim);
      prefetch_keys(sequence.v, task.kv_head, next, problem.value_dim);
      const Block block = clip({k, v, layout.key_stride, layout.value_stride, keys}, tiles[t].seen_by_any);
      if (block.keys.begin < block.keys.end) absorb(problem, tiles[t], block, scratch);
    }
  }

  for (Index t = 0; t < count; ++t) unpack_output(problem, task, tiles[t]);
}

constexpr Kernel make_kernel(const char* isa) { return {isa, kTileRows, scratch_floats, run_task}; }

}  // namespace
}  // namespace agentsched
