// c = a b^T for one tile, through TMA, a pipeline and WGMMA, with each operand in either order.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct Product {
  using T = typename Config::dtype;
  static constexpr int threads = 2 * warpgroup_threads, n = Config::n, depth = Config::depth;

  template <int Rows, bool Transposed>
  using Operand = Tma<const T, 2, Transposed ? depth : Rows, Transposed ? Rows : depth>;
  using A = Operand<mma_rows, Config::transposed_a>;
  using B = Operand<n, Config::transposed_b>;

  struct Shared {
    Pipeline<typename A::Tile, 2> a;
    Pipeline<typename B::Tile, 2> b;
  };

  template <bool Transposed, class View>
  static VIDRIAL_FN auto by_rows(View view) {
    if constexpr (Transposed) return view.transposed();
    else return view;
  }

  static VIDRIAL_FN void run(Shared& shared, const A& a, const B& b, Global<float, 2> c,
                             int steps) {
    if (threadIdx.x == 0) shared.a.init(4), shared.b.init(4);
    __syncthreads();
    const auto produce = [&] {
      PipelineProducer as(shared.a);
      PipelineProducer bs(shared.b);
      for (int k = 0; k < (steps - Config::withheld) * depth; k += depth) {
        as.push(a, {Config::transposed_a * k, !Config::transposed_a * k});
        bs.push(b, {Config::transposed_b * k, !Config::transposed_b * k});
      }
    };
    WarpRoles<1>::split(produce, [&](int) {
      PipelineConsumer<decltype(shared.a)> as(shared.a);
      PipelineConsumer<decltype(shared.b)> bs(shared.b);
      Accumulator<n> sum;
      fill(sum, 0.f);
      for (int step = 0; step < steps; ++step) {
        as.wait(), bs.wait();
        const auto a_tile = by_rows<Config::transposed_a>(as.tile());
        const auto b_tile = by_rows<Config::transposed_b>(bs.tile());
        if constexpr (Config::a_in_registers) {
          OperandFragment<T, depth> held;
          load(held, a_tile);
          gemm_add(sum, held, b_tile);
        } else {
          gemm_add(sum, a_tile, b_tile);
        }
        gemm_wait(sum);
        as.pop(), bs.pop();
      }
      store(c.matrix(), sum);
    });
  }
};
