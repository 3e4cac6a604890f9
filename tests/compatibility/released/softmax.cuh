// Softmax over each row of a matrix. A block holds whole rows in its registers.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct Softmax {
  using T = typename Config::dtype;
  static constexpr int threads = Config::rows * Config::lanes;
  using P = RowMajorPartition<Config::rows, Config::capacity, Config::rows, Config::lanes,
                              Config::vector>;

  static VIDRIAL_FN void run(Global<const T, 2, Config::vector> input,
                             Global<T, 2, Config::vector> output) {
    const int first_row = blockIdx.x * Config::rows;
    Fragment<T, P> loaded;
    load(loaded, input.matrix().from(first_row), T(-infinity));

    auto x = convert<float>(loaded);
    const auto top = reduce_rows(x, Max{});
    for_each_element<P>([&](Element e) { x[e] = __expf(x[e] - top[e]); });
    const auto total = reduce_rows(x, Sum{});
    for_each_element<P>([&](Element e) { x[e] *= 1 / total[e]; });

    store(output.matrix().from(first_row), convert<T>(x));
  }

  static constexpr void describe(Facts& facts) { facts.layout<Fragment<T, P>>("x"); }
};
