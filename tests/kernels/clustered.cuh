// A persistent grid of clusters, whose blocks each take a tile of a's rows at a time. They copy a
// through one another's shared memory, and then find a b^T, for which they load b together.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct Clustered {
  static constexpr int blocks = Config::blocks_per_cluster, cols = 64, depth = 32;
  static constexpr int threads = WarpRoles<1>::threads;
  static constexpr bool starts_early = true;
  using Peers = Cluster<blocks>;
  using A = Tma<const float16, 2, mma_rows, depth>;
  using B = MulticastTma<const float16, 2, cols, depth, blocks>;

  struct Shared {
    Pipeline<typename A::Tile, 2> a;
    Pipeline<typename B::Tile, 2, NoMetadata, blocks> b;
    typename A::Tile passed;
    int row;
  };

  // For the emulator to report.
  enum Mistake { none, no_first_sync, no_last_sync, no_tail, no_such_rank, pop_missed };

  // The blocks of a cluster all make as many calls, so the last rows may lie past the edge.
  template <class F>
  static VIDRIAL_FN void for_each_tile(const A& a, F&& f) {
    for (int first = Peers::index() * blocks * mma_rows; first < a.size(0);
         first += Peers::count() * blocks * mma_rows) {
      f(first + int(Peers::rank()) * mma_rows);
    }
  }

  static VIDRIAL_FN void run(Shared& shared, const A& a, const B& b, Global<float, 2> product,
                             Global<float16, 2> copy, int mistake) {
    if (threadIdx.x == 0) shared.a.init(4), shared.b.init(4);
    if (mistake != no_first_sync) Peers::sync_after_init();
    arch::wait_for_earlier_kernels();

    // A block writes to the next, and reads what the next has written to the one after it.
    const int next = (Peers::rank() + 1) % blocks + blocks * (mistake == no_such_rank);
    for_each_tile(a, [&](int row) {
      Fragment<float16, RowMajorPartition<mma_rows, depth, 64, 4, 8>> part;
      load(part, a.global().matrix().from(row, 0));
      store(Peers::map(shared.passed.view(), next), part);
      if (threadIdx.x == 0) shared.row = row;
      Peers::sync();
      load(part, Peers::map(shared.passed.view(), (next + 1) % blocks));
      store(copy.matrix().from(*Peers::map(&shared.row, next), 0), part);
      if (mistake != no_last_sync) Peers::sync();
    });
    if (mistake == no_last_sync) return;

    const auto produce = [&] {
      PipelineProducer as(shared.a);
      PipelineProducer bs(shared.b);
      for_each_tile(a, [&](int row) {
        for (int k = 0; k < a.size(1); k += depth) {
          as.push(a, {row, k});
          if constexpr (blocks > 1) {
            if (k == depth) {  // a shared pipeline may also hold what is not multicast
              bs.push(B::bytes, {},
                      [&](auto& tile, auto& done) { b.load_alone(tile.view(), {0, k}, done); });
              continue;
            }
          }
          bs.push(b, {0, k}, {}, k ? Reuse::likely : Reuse::never);
        }
      });
      if (mistake != no_tail) bs.tail();
    };
    WarpRoles<1>::split(produce, [&](int) {
      PipelineConsumer<decltype(shared.a)> as(shared.a);
      PipelineConsumer<decltype(shared.b)> bs(shared.b);
      for_each_tile(a, [&](int row) {
        Accumulator<cols> sums;
        fill(sums, 0.f);
        for (int k = 0; k < a.size(1); k += depth) {
          as.wait(), bs.wait();
          gemm_add(sums, as.tile(), bs.tile());
          gemm_wait(sums);
          as.pop();
          if (mistake == pop_missed && Peers::rank() == 1) bs.advance();
          else bs.pop();
        }
        store(product.matrix().from(row, 0), sums);
      });
    });
  }
};
