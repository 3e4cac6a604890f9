// Keys and values that are stored in e4m3. Spare warps widen each tile to 16 bits, which is exact,
// on its way from the producer to the consumers. The scales join the float32 results.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::attention {

template <class Config>
inline constexpr bool has_fp8_cache = requires { requires Config::fp8_cache; };

// What the tensor cores multiply. e4m3 widens four times as fast to float16 as to bfloat16, so the
// queries change instead, unless they come in chunks.
template <class Config>
using OperandType =
    conditional_t<has_fp8_cache<Config> && Config::head_size <= 256 && Config::value_size <= 256,
                  float16, typename Config::dtype>;

// Divided by this power of two, a row of bfloat16 whose largest size is `top` is exact in float16.
VIDRIAL_FN float unit_for_float16(float top) {
  return __uint_as_float(__float_as_uint(fmaxf(top, 0x1p-100f)) & 0x7f800000) * 0x1p-14f;
}

template <class To, class T, int Rows, int Cols, class Offsets, int Swizzle>
VIDRIAL_FN auto viewed_as(SharedView<T, Rows, Cols, Offsets, Swizzle> view) {
  return SharedView<To, Rows, Cols, Offsets, Swizzle>{view.origin};
}

// Converts a warpgroup's queries where they lie, and returns what each row was divided by.
template <class To, class View>
VIDRIAL_FN RowValues<float, 2> convert_queries(View queries, int warpgroup) {
  using T = typename View::value_type;
  using P = MmaPartition<mma_rows, 16>;
  PerRow<float, P> top(0), unit(1), factor;
  if constexpr (!is_same_v<To, T>) {
    const auto for_each_part = [&](auto&& f) {
#pragma unroll 1
      for (int i = 0; i < View::cols / P::cols; ++i) {
        const auto part = queries.template col_group<P::cols>(i);
        Fragment<T, P> x;
        load(x, part), f(convert<float>(x), viewed_as<To>(part));
      }
    };
    for_each_part([&](auto x, auto) {
      for_each_element<P>([&](Element e) { top[e] = fmaxf(top[e], fabsf(x[e])); });
    });
    top = combine_threads<P>(top, Max{});
    for_each_row<P>([&](Element row) {
      unit[row] = unit_for_float16(top[row]), factor[row] = arch::approximate_reciprocal(unit[row]);
    });
    for_each_part([&](auto x, auto part) { scale_rows(x, factor), store(part, convert<To>(x)); });
    arch::fence_shared_for_async();
    sync_warpgroup(warpgroup);
  }
  return unit;
}

struct NoCacheScales {
  static VIDRIAL_FN NoCacheScales assemble() { return {}; }
  VIDRIAL_FN float of_keys(int /*head*/) const { return 1; }
  VIDRIAL_FN float of_values(int /*head*/) const { return 1; }
};

// By query head. A tensor of one element has a stride of 0.
struct CacheScales {
  const Global<const float, 1>& keys;
  const Global<const float, 1>& values;
  unsigned heads_per_key_head;

  static VIDRIAL_FN CacheScales assemble(const Global<const float, 1>& keys,
                                         const Global<const float, 1>& values, int fold) {
    return {keys, values, unsigned(fold)};
  }
  VIDRIAL_FN float of_keys(int head) const { return at(keys, head); }
  VIDRIAL_FN float of_values(int head) const { return at(values, head); }

 private:
  VIDRIAL_FN float at(const Global<const float, 1>& scales, int head) const {
    return scales.row()[{0, int(head / heads_per_key_head)}];
  }
};

template <class Config>
using CacheScalesOf = conditional_t<has_fp8_cache<Config>, CacheScales, NoCacheScales>;

// Travels with a tile of e4m3, or alone after the last.
template <class Metadata>
struct Loaded {
  Metadata metadata;
  bool is_tile;

  Loaded() = default;
  VIDRIAL_FN Loaded(Metadata metadata) : metadata(metadata), is_tile(true) {}
};

// One of the Warps that move tiles from one pipeline to the other.
template <class Narrow, class Wide, int Warps>
class Widener {
 public:
  VIDRIAL_FN Widener(Narrow& narrow, Wide& wide, int warp) : from(narrow), to(wide), warp(warp) {}

  // False if there are no more.
  VIDRIAL_FN bool next() {
    from.wait();
    const auto [metadata, is_tile] = from.metadata();
    if (!is_tile) return false;
    to.push_together(0, metadata, [&](auto& tile, arch::Barrier&) {
      widen(tile.view(), from.tile());
      arch::fence_shared_for_async();
    });
    return from.pop_unfenced(), true;
  }

 private:
  // Neighbouring lanes take neighbouring rows, which the swizzles keep in different banks.
  template <class To, class From>
  VIDRIAL_FN void widen(To wide, From narrow) const {
    constexpr int across = From::cols / 64, turns = ceil_div(From::rows, 8 * Warps);
    constexpr int pieces = across * turns, ahead = Warps;
    const Place own{8 * warp + lane_index() % 8, lane_index() / 8 * 16};
    const auto at = [&](auto view, int piece, int col) {
      const uint32_t first = view.address_from_eighth_line(own.row, own.col + col);
      return static_cast<uint4*>(__cvta_shared_to_generic(
          view.block_from(first, piece / across * 8 * Warps, piece % across * 64)));
    };
    const auto exists = [&](int piece) {
      return From::rows % (8 * Warps) == 0 || piece / across < turns - 1 ||
             own.row < From::rows % (8 * Warps);
    };
    // The tensor cores hold up loads from shared memory, so several are in flight.
    Fragment<float8_e4m3, RowMajorPartition<1, 16, 1, 1, 16>> bytes[pieces];
    unroll<pieces + ahead>([&](int next) {
      const int piece = next - ahead;
      if (piece >= 0 && exists(piece)) {
        const auto halves = convert<typename To::value_type>(bytes[piece]);
        const uint32_t* w = halves.words();
        *at(wide, piece, 0) = {w[0], w[1], w[2], w[3]};
        *at(wide, piece, 8) = {w[4], w[5], w[6], w[7]};
      }
      if (next < pieces) {
        const uint4 x = *at(narrow, exists(next) ? next : 0, 0);
        uint32_t* w = bytes[next].words();
        w[0] = x.x, w[1] = x.y, w[2] = x.z, w[3] = x.w;
      }
    });
  }

  PipelineConsumer<Narrow> from;
  PipelineProducer<Wide> to;
  const int warp;
};

// Keys and values by turns, until the producer says that it is done. `values` may be NoPipeline.
template <int Warps, class Keys, class WideKeys, class Values, class WideValues>
VIDRIAL_FN void widen_tiles(int warp, Keys& keys, WideKeys& wide_keys, Values& values,
                            WideValues& wide_values) {
  Widener<Keys, WideKeys, Warps> of_keys(keys, wide_keys, warp);
  if constexpr (is_same_v<Values, NoPipeline>) {
    while (of_keys.next()) {
    }
  } else {
    Widener<Values, WideValues, Warps> of_values(values, wide_values, warp);
    while (of_keys.next()) of_values.next();
  }
}

// The tile of a tensor as the consumers get it, and the pipeline that the producer fills.
template <class Config, class Tensor, class View = typename Tensor::Tile::View>
using WideTile =
    conditional_t<has_fp8_cache<Config>, SharedTile<OperandType<Config>, View::rows, View::cols>,
                  typename Tensor::Tile>;

template <bool Present, class Tensor, int Stages, class Metadata = NoMetadata>
using NarrowPipeline =
    conditional_t<Present, Pipeline<typename Tensor::Tile, Stages, Loaded<Metadata>>, NoPipeline>;

}  // namespace vidrial::attention
