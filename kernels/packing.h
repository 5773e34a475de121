// Moves numbers between the caller's tensors and the layouts of tile.h. Nothing else reads or writes the
// tensors, so strides and element types stop here.
#pragma once

#include "tile.h"

namespace agentsched {
namespace {

constexpr Index kLineFloats = 16;
static_assert(kLineFloats % kLanes == 0 && kLineFloats % kStrip == 0);

inline Index smaller(Index a, Index b) { return a < b ? a : b; }
inline Index larger(Index a, Index b) { return a > b ? a : b; }

// Up to kLanes numbers, followed by zeros.
inline Vec read(const float* from, Index stride, Index count) {
  if (stride == 1 && count >= kLanes) return load(from);
  float lanes[kLanes] = {};
  for (Index i = 0; i < smaller(count, kLanes); ++i) lanes[i] = from[i * stride];
  return load(lanes);
}

inline void write(float* to, Index stride, Index count, Vec x) {
  if (stride == 1 && count >= kLanes) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  for (Index i = 0; i < smaller(count, kLanes); ++i) to[i * stride] = lanes[i];
}

// Where each of kLanes rows starts. Lanes past the tile's end repeat its last row.
template <class T>
void locate(T* (&starts)[kLanes], const View<T>& view, Index group, Index kv_head, Range rows) {
  Index position = rows.begin / group, head = rows.begin % group;
  for (int lane = 0; lane < kLanes; ++lane) {
    starts[lane] = view.data + (kv_head * group + head) * view.head_stride + position * view.position_stride;
    if (rows.begin + lane + 1 < rows.end && ++head == group) head = 0, ++position;
  }
}

void pack_queries(const Problem& problem, const Task& task, const Tile& tile) {
  const View<const float> q = task.sequence->q;
  const Vec scale = splat(static_cast<float>(problem.scale * 1.4426950408889634));  // log2(e)
  for (Index row = tile.rows.begin; row < tile.rows.end; row += kLanes) {
    const float* starts[kLanes];
    locate(starts, q, problem.group, task.kv_head, {row, tile.rows.end});
    for (Index dim = 0; dim < problem.key_dim; dim += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = read(starts[i] + dim * q.dim_stride, q.dim_stride, problem.key_dim - dim);
      }
      transpose(square);
      float* const to = tile.q + dim * kTileRows + (row - tile.rows.begin);
      UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kTileRows, square[i] * scale);
    }
  }
}

void unpack_output(const Problem& problem, const Task& task, const Tile& tile) {
  const View<float> out = task.sequence->out;
  for (Index row = tile.rows.begin; row < tile.rows.end; row += kLanes) {
    float* starts[kLanes];
    locate(starts, out, problem.group, task.kv_head, {row, tile.rows.end});
    const Index lane = row - tile.rows.begin;
    const Vec share = splat(1.0f) / load(tile.total + lane);
    for (Index dim = 0; dim < problem.value_dim; dim += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = load(tile.out + (dim + i) * kTileRows + lane) * share;
      }
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) {
        write(starts[i] + dim * out.dim_stride, out.dim_stride, problem.value_dim - dim, square[i]);
      }
    }
  }
}

// Copies keys or values to `to`, (keys, stride).
void pack_keys(const View<const float> view, Index head, Range keys, Index dims, float* to, Index stride) {
  for (Index key = keys.begin; key < keys.end; ++key, to += stride) {
    const float* const from = view.data + head * view.head_stride + key * view.position_stride;
    for (Index dim = 0; dim < dims; dim += kLanes) {
      store(to + dim, read(from + dim * view.dim_stride, view.dim_stride, dims - dim));
    }
  }
}

// Asks for keys or values that pack_keys will soon want, so that they arrive during the arithmetic.
[[gnu::always_inline]] inline void prefetch_keys(const View<const float>& view, Index head, Range keys,
                                                 Index dims) {
  if (view.dim_stride != 1) return;
  for (Index key = keys.begin; key < keys.end; ++key) {
    const float* const from = view.data + head * view.head_stride + key * view.position_stride;
    for (Index dim = 0; dim < dims; dim += kLineFloats) __builtin_prefetch(from + dim, 0, 2);
  }
}

}  // namespace
}  // namespace agentsched
