// A kernel that makes the mistake it is told to. test_emulator.py finds each by its comment.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct Mistakes {
  static constexpr int threads = warpgroup_threads;
  static constexpr bool starts_early = true;
  using Tiles = Tma<bfloat16, 2, 64, 64>;
  struct Shared {
    Pipeline<Tiles::Tile, 1> pipeline;
    SharedTile<float, 8, 8> small;
    int order[4], arrived;
  };

  static VIDRIAL_FN int recurse(volatile int* depth) {
    volatile int own[1000] = {*depth + 1};
    return recurse(own) + own[1];
  }

  static VIDRIAL_FN void run(Shared& shared, int mistake, Global<float, 2> x,
                             Global<const float, 1> input, const Tiles& tiles) {
    const auto view = x.matrix();
    const auto tile = shared.pipeline.tiles[0].view();
    const int own = threadIdx.x, warp = warp_index();
    if (mistake == 1) view[{0, 0}] = 1;  // early
    arch::wait_for_earlier_kernels();
    if (mistake == 2) shared.pipeline.full[0].arrive();  // before init
    if (own == 0) shared.pipeline.init(4), shared.arrived = 0;
    __syncthreads();

    PipelineConsumer<decltype(shared.pipeline)> reader(shared.pipeline);
    const auto push = [&] {
      if (warp == 0) PipelineProducer(shared.pipeline).push(tiles, {0, 0});
    };
    MmaFragment<bfloat16, 64> part;
    Accumulator<64> sums;
    const auto multiply = [&] { push(), reader.wait(), gemm(sums, tile, tile); };
    // clang-format off
    switch (mistake) {
      case 3: view[{view.rows, 2}] = 1; break;  // past the end
      case 4: view[{0, 0}] = view[{-1, 0}]; break;  // before the start
      case 5: view[{1, view.cols}] = 1; break;  // in a gap
      case 6: *const_cast<float*>(input.row().origin) = 1; break;  // to an input
      case 7: *static_cast<volatile float*>(nullptr) = 1; break;  // null
      case 8: view[{0, 0}] = *detail::shared_pointer<float>(shared.small.view(), {own, 0}); break;  // outside a tile
      case 9: shared.order[warp + 1] = 1; break;  // outside an array
      case 10: store(GlobalView<float, 4>{&view[{0, 1}], 1, 4, 0, 1}, Fragment<float, RowMajorPartition<1, 512, 1, 128, 4>>{}); break;  // misaligned
      case 11: view[{0, 0}] = 7 / own; break;  // by zero
      case 12: view[{0, 0}] = recurse(&shared.arrived); break;  // recursion
      case 13: __trap();  // trap
      case 14: for (;;) asm volatile(""); // endless
      case 15: if (warp == 3) arch::named_barrier_wait(5, 64); else reader.wait(); break;  // deadlock
      case 16: if (own % 2) __syncwarp(); else __syncthreads(); break;  // diverged
      case 17: arch::named_barrier_wait(1, warp ? 128 : 96); break;  // counts differ
      case 18: push(), __syncthreads(), load(part, tile); break;  // no wait
      case 19: push(); break;  // abandoned
      case 20: multiply(), view[{0, 0}] = sums.values[own % 32]; break;  // no gemm_wait
      case 21: multiply(), store(tile, part); break;  // operand in use
      case 22: multiply(), fill(sums, 0.f), gemm_wait(sums); break;  // overwritten
      case 23: store(tile, part), __syncthreads(), gemm(sums, tile, tile); break;  // no fence
      case 24: arch::tma_store(tiles.raw.map, {}, tile.origin), arch::tma_commit_stores(); break;  // store not awaited
      case 25: arch::grow_registers<256>(); break;  // registers
      case 26: arch::wgmma_wait<0>(); break;  // other generation
      // These are no mistakes, but show what a kernel can observe.
      case 100: view[{0, 0}] = shared.small.data[5]; break;
      case 101: if (lane_index() == 0) view[{0, atomicAdd(&shared.arrived, 1)}] = warp; break;
      case 102: if (own == 77) printf("thread %d has %.1f\n", own, input.row()[{0, 1}]); break;
    }
    // clang-format on
  }
};
