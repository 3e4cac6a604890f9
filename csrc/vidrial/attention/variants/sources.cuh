// The Source policy: how a tile of keys or values gets from its tensor into a pipeline.
#pragma once

#include <vidrial/attention/split_d/chunks.cuh>

namespace vidrial::attention {

struct Contiguous {
  static VIDRIAL_FN Contiguous assemble() { return {}; }

  template <class Keys>
  struct Location {
    Keys keys;
    int batch, key;
  };

  // Of the tile from `key` on, which counts from the start of `keys`. It serves the values too.
  template <class Tensor, class Keys>
  VIDRIAL_FN Location<Keys> locate(int batch, Keys keys, int key) const {
    return {keys, batch, key};
  }

  template <class Writer, class Tensor, class Keys, class StageMetadata = NoMetadata>
  static VIDRIAL_FN void push(Writer& pipeline, const Tensor& tensor, Location<Keys> at, int head,
                              StageMetadata metadata = {}, Reuse reuse = Reuse::likely,
                              int col = 0) {
    pipeline.push(rows_of(tensor, at.keys), {at.batch, head, at.key, col}, metadata, reuse);
  }

  template <int Loads>
  VIDRIAL_FN bool lacks_any(int /*batch*/, Range /*keys*/) const {
    return false;
  }
};

// The tensor is (page, head, key, feature). Each lane looks up and loads a box of a tile.
struct Paged {
  const Integers<2>& table;
  int pages, page_size;

  static VIDRIAL_FN Paged assemble(const Integers<2>& table, int pages, int page_size) {
    return {table, pages, page_size};
  }

  struct Box {
    int page, row, live_rows;  // of the page
  };

  // A page that does not exist reads as zeros.
  template <class Tensor>
  VIDRIAL_FN auto locate(int batch, Range keys, int first_key) const {
    cuda::std::array<Box, ceil_div(Tensor::boxes, warp_threads)> boxes;
    unroll<ceil_div(Tensor::boxes, warp_threads)>([&](int i) {
      const int key =
          first_key + min(i * warp_threads + lane_index(), Tensor::boxes - 1) * Tensor::box_rows;
      const auto [row, entry] = unravel(key, page_size);
      const int page = key < keys.end ? page_at(batch, entry) : -1;
      boxes[i] = {max(page, 0), row, page < 0 ? 0 : keys.end - (key - row)};
    });
    return boxes;
  }

  template <class Writer, class Tensor, class Boxes, class StageMetadata = NoMetadata>
  static VIDRIAL_FN void push(Writer& pipeline, const Tensor& tensor, const Boxes& boxes, int head,
                              StageMetadata metadata = {}, Reuse reuse = Reuse::likely,
                              int col = 0) {
    pipeline.push_together(Tensor::bytes, metadata, [&](auto& tile, arch::Barrier& done) {
      const auto load = [&](Box at, int box) {
        rows_of(tensor, Range{0, at.live_rows})
            .load(tile.view(), {at.page, head, at.row, col}, done, reuse, box);
      };
      unroll<ceil_div(Tensor::boxes, warp_threads)>([&](int i) {
        const int first = i * warp_threads;
        if constexpr (Arch::has_tma) {
          if (first + lane_index() < Tensor::boxes) load(boxes[i], first + lane_index());
        } else {  // the whole warp loads each
#pragma unroll 1
          for (int lane = 0; lane < min(Tensor::boxes - first, warp_threads); ++lane) {
            const auto its = [&](int x) { return __shfl_sync(~0u, x, lane); };
            load({its(boxes[i].page), its(boxes[i].row), its(boxes[i].live_rows)}, first + lane);
          }
        }
      });
    });
  }

  // Whether one of these keys is on such a page. Each lane of a warp has Loads in flight.
  template <int Loads>
  VIDRIAL_FN bool lacks_any(int batch, Range keys) const {
    bool lacks = false;
    const int last = keys.size() > 0 ? (keys.end - 1) / page_size : -1;
#pragma unroll 1
    for (int entry = keys.begin / page_size + lane_index(); entry <= last;
         entry += Loads * warp_threads) {
      unroll<Loads>(
          [&](int i) { lacks |= page_at(batch, min(entry + i * warp_threads, last)) < 0; });
    }
    return any_lane(lacks);
  }

 private:
  VIDRIAL_FN int page_at(int batch, int entry) const {
    const uint64_t page = table.at(-1, batch, entry);
    return page < pages ? int(page) : -1;
  }
};

template <class Config>
struct SourceOf : conditional_t<Config::page_rows != 0, Paged, Contiguous> {
  using Base = conditional_t<Config::page_rows != 0, Paged, Contiguous>;
  CacheScalesOf<Config> scales;

  static VIDRIAL_FN SourceOf assemble(Base base, CacheScalesOf<Config> scales) {
    return {base, scales};
  }
};

// Tiles of Config::key_tile keys, in boxes that no page ends within.
template <class Config, int Cols, int Warps = 1>
using KeyTensor = conditional_t<Config::ragged,
                                RaggedTma<const StreamedType<Config>, 4, Config::key_tile, Cols,
                                          cute::gcd(Config::page_rows, Config::key_tile)>,
                                Tma<const StreamedType<Config>, 4, Config::key_tile, Cols, Warps>>;

}  // namespace vidrial::attention
