// y = x / sqrt(mean(x^2) + eps) * weight over each row, and its gradients.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct Rows {
  using T = typename Config::dtype;
  static constexpr int threads = Config::threads;
  using P = RowMajorPartition<1, Config::capacity, 1, threads, Config::vector>;
  using Row = Fragment<T, P>;
  using Floats = Fragment<float, P>;

  template <class F>
  static VIDRIAL_FN float row_mean(int cols, F&& term) {
    PerRow<float, P> sum(0);
    for_each_element<P>([&](Element e) { sum[e] += term(e); });
    return combine_threads<P>(sum, Sum{}).values[0] * __frcp_rn(cols);
  }

  static VIDRIAL_FN float inverse_rms(const Floats& x, int cols, float eps) {
    return rsqrtf(row_mean(cols, [&](Element e) { return x[e] * x[e]; }) + eps);
  }
};

template <class Config>
struct RmsNorm : Rows<Config> {
  using R = Rows<Config>;
  using T = typename R::T;
  static constexpr int vector = Config::vector;

  static VIDRIAL_FN void run(Global<const T, 2, vector> input, Global<const T, 1, vector> weights,
                             Global<T, 2, vector> output, float eps) {
    const int first = blockIdx.x * Config::rows;
    typename R::Row weight, loaded[Config::rows];
    unroll<Config::rows>([&](int i) { load(loaded[i], input.matrix().from(first + i)); });
    load(weight, weights.row());

    unroll<Config::rows>([&](int i) {
      auto x = convert<float>(loaded[i]);
      const float scale = R::inverse_rms(x, input.size(1), eps);
      const auto factor = convert<float>(weight);
      for_each_element<typename R::P>([&](Element e) { x[e] *= scale * factor[e]; });
      store(output.matrix().from(first + i), convert<T>(x));
    });
  }
};

// Block b takes rows b, b + blocks, ..., and writes their share of the weight's gradient. Adding
// the shares afterwards, and not by atomics, makes the result the same every time.
template <class Config>
struct RmsNormBackward : Rows<Config> {
  using R = Rows<Config>;
  using T = typename R::T;
  using P = typename R::P;
  static constexpr int vector = Config::vector;

  static VIDRIAL_FN void run(Global<const T, 2, vector> input, Global<const T, 1, vector> weights,
                             Global<const T, 2, vector> output_grad,
                             Global<T, 2, vector> input_grad,
                             Global<float, 2, (vector < 4 ? vector : 4)> shares, float eps) {
    const int cols = input.size(1), blocks = gridDim.x;
    typename R::Row weight, loaded[Config::rows], loaded_grad[Config::rows];
    typename R::Floats share;
    load(weight, weights.row());
    fill(share, 0.f);
    const auto fetch = [&](int i, int row) {
      load(loaded[i], input.matrix().from(row));
      load(loaded_grad[i], output_grad.matrix().from(row));
    };
    unroll<Config::rows>([&](int i) { fetch(i, blockIdx.x + i * blocks); });

    for (int first = blockIdx.x; first < input.size(0); first += Config::rows * blocks) {
      unroll<Config::rows>([&](int i) {
        const int row = first + i * blocks;
        if (row >= input.size(0)) return;
        auto x = convert<float>(loaded[i]), grad = convert<float>(loaded_grad[i]);
        fetch(i, row + Config::rows * blocks);  // arrives while this row is worked on

        const float scale = R::inverse_rms(x, cols, eps);
        const auto factor = convert<float>(weight);
        for_each_element<P>([&](Element e) {
          x[e] *= scale;
          share[e] += grad[e] * x[e];
          grad[e] *= factor[e];
        });
        const float along_x = R::row_mean(cols, [&](Element e) { return grad[e] * x[e]; });
        for_each_element<P>([&](Element e) { grad[e] = (grad[e] - along_x * x[e]) * scale; });
        store(input_grad.matrix().from(row), convert<T>(grad));
      });
    }
    store(shares.matrix().from(blockIdx.x), share);
  }
};
