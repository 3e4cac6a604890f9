// The sums of the rows of a b^T, for one tile of b. Each block of a cluster multiplies its own tile
// of a by b, which they load together, and the blocks then add up their products.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct ClusterProduct {
  static constexpr int blocks = Config::blocks_per_cluster, depth = 32, cols = 64;
  static constexpr int threads = 2 * warpgroup_threads;
  static constexpr bool starts_early = true;
  using Peers = Cluster<blocks>;
  using A = Tma<const float16, 2, mma_rows, depth>;
  using B = MulticastTma<const float16, 2, cols, depth, blocks>;

  struct Shared {
    Pipeline<typename A::Tile, 2> a;
    Pipeline<typename B::Tile, 2, NoMetadata, blocks> b;
    SharedTile<float, mma_rows, cols> products;
  };
};
