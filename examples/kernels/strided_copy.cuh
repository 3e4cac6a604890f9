// Copies a matrix. The way through shared memory lets both the reads and the writes run along
// their own tensor's contiguous dimension, even when the two differ.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct Copy {
  using T = typename Config::dtype;
  static constexpr int threads = Config::threads, tile = Config::tile;

  // `Lanes` threads side by side in a row, with 16 bytes each.
  template <int Lanes>
  using Piece = Fragment<T, RowMajorPartition<tile, tile, threads / Lanes, Lanes, 16 / sizeof(T)>>;
  using Read = Piece<8>;
  using Write = Piece<Config::write_lanes>;
  using Shared = SharedTile<T, tile, tile>;

  // With Config::transpose, `to` has the shape of the transpose of `from`.
  static VIDRIAL_FN void run(Shared& shared, Global<T, 2, Config::write_vector> to,
                             Global<const T, 2, Config::read_vector> from) {
    const int across = ceil_div(from.size(1), tile);
    const int row = blockIdx.x / across * tile, col = blockIdx.x % across * tile;
    Read read;
    Write write;

    load(read, from.matrix().from(row, col));
    store(shared.view(), read);
    __syncthreads();
    if constexpr (Config::transpose) {
      load(write, shared.view().transposed());
      store(to.matrix().from(col, row), write);
    } else {
      load(write, shared.view());
      store(to.matrix().from(row, col), write);
    }
  }

  static constexpr void describe(Facts& facts) {
    facts.layout<Read>("read");
    facts.layout<Shared>("shared");
    facts.layout<Write>("write");
  }
};
