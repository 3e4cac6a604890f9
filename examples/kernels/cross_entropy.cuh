// The cross-entropy of each row of logits, and its gradient. A block takes one row, which is too
// long for its registers, a tile at a time.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct Block {
  // The bound leaves a thread 64 registers. With more, too few loads would be in flight.
  static constexpr int threads = Config::threads, blocks_per_sm = 1024 / threads;
};

template <class Config>
struct Row {
  using T = typename Config::dtype;
  static constexpr int threads = Config::threads, run_length = 16 / sizeof(T);
  using P = RowMajorPartition<1, Config::loads * threads * run_length, 1, threads, run_length>;
  static constexpr int ignore_index = -100;

  GlobalView<const T, 1> logits;
  int64_t target;

  VIDRIAL_FN Row(Global<const T, 2> all_logits, Integers<1> targets)
      : logits(all_logits.row(blockIdx.x)), target(targets.at(0, blockIdx.x)) {}

  VIDRIAL_FN bool has_target() const { return 0 <= target && target < logits.cols; }

  VIDRIAL_FN float log_sum_exp() const {
    OnlineLogSumExp<P> lse;
    for (int col = aligned_start(logits); col < logits.cols; col += P::cols) {
      Fragment<T, P> x;
      load_unaligned(x, logits, col, T(-infinity));
      lse.add(convert<float>(x));
    }
    return lse.finish().values[0];
  }

  VIDRIAL_FN float loss(float lse) const {
    if (target == ignore_index) return 0;
    return has_target() ? lse - float(logits[{0, int(target)}]) : not_a_number;
  }

  // From the last tile to the first, for after log_sum_exp the last are in the L2 cache.
  VIDRIAL_FN void write_gradient(GlobalView<T, 1> to, float lse, float d_loss, float d_lse,
                                 Reuse reuse = Reuse::likely) const {
    d_loss = target == ignore_index ? 0 : has_target() ? d_loss : not_a_number;
    const int first = aligned_start(logits);
    const int tiles = ceil_div(logits.cols - first, P::cols);
    for (int i = 0; i < tiles; ++i) {
      const int col = first + (tiles - 1 - i) * P::cols;
      Fragment<T, P> loaded;
      load_unaligned(loaded, logits, col, T(-infinity), reuse);
      auto x = convert<float>(loaded);
      const int hot = int(target) - col - P::origin().col;
      for_each_element<P>([&](Element e) {
        const float weight = fast_exp2((x[e] - lse) * 1.44269504089f);
        x[e] = weight * (d_loss + d_lse) - (P::offset(e.value).col == hot ? d_loss : 0);
      });
      store_unaligned(to, col, convert<T>(x), reuse);
    }
  }
};

template <class T>
VIDRIAL_FN T& own(Global<T, 1> vector) {
  return vector.row()[{0, int(blockIdx.x)}];
}

template <class Config, class T = typename Config::dtype>
struct CrossEntropy : Block<Config> {
  static VIDRIAL_FN void run(Global<const T, 2> logits, Integers<1> targets, Global<float, 1> loss,
                             Global<float, 1> lse) {
    const Row<Config> row(logits, targets);
    const float found = row.log_sum_exp();
    if (threadIdx.x == 0) own(loss) = row.loss(found), own(lse) = found;
  }
};

template <class Config, class T = typename Config::dtype>
struct CrossEntropyBackward : Block<Config> {
  static VIDRIAL_FN void run(Global<const T, 2> logits, Integers<1> targets,
                             Global<const float, 1> lse, Global<const float, 1> d_loss,
                             Global<const float, 1> d_lse, Global<T, 2> d_logits) {
    const Row<Config> row(logits, targets);
    row.write_gradient(d_logits.row(blockIdx.x), own(lse), own(d_loss), own(d_lse));
  }
};

// Both at once, so that the second pass over a row finds it in the L2 cache. What that pass
// reads and writes is never reused, and should not push out the rows of other blocks.
template <class Config, class T = typename Config::dtype>
struct CrossEntropyWithGradient : Block<Config> {
  static VIDRIAL_FN void run(Global<const T, 2> logits, Integers<1> targets,
                             Global<const float, 1> d_loss, Global<float, 1> loss,
                             Global<T, 2> d_logits) {
    const Row<Config> row(logits, targets);
    const float lse = row.log_sum_exp();
    if (threadIdx.x == 0) own(loss) = row.loss(lse);
    row.write_gradient(d_logits.row(blockIdx.x), lse, own(d_loss), 0, Reuse::never);
  }
};
