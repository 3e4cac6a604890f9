// A small kernel for each primitive of the core. test_primitives.py states what each must give.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class T, class View>
VIDRIAL_FN void dump(GlobalView<T, 1> to, View from) {
  for (int i = threadIdx.x; i < View::rows * View::cols; i += blockDim.x) {
    const Place p{i / View::cols, i % View::cols};
    to[p] = *detail::shared_pointer<T>(from, p);
  }
}

// Each block loads the tile at its corner: through a Pipeline, a MultistagePipeline or a RaggedTma.
template <class Config>
struct TileLoad {
  using T = typename Config::dtype;
  static constexpr int warps = Config::warps, threads = warps * warp_threads;
  using From = MaybeRaggedTma<Config::ragged, const T, 3, Config::rows, Config::cols, warps>;
  using Shared = PipelineFor<warps, typename From::Tile, 1>;

  static VIDRIAL_FN void run(Shared& pipeline, const From& from, Integers<2> corners, int begin,
                             int end, Global<T, 3> tiles) {
    if (threadIdx.x == 0) pipeline.init(1);
    __syncthreads();
    int corner[3];
    unroll<3>([&](int dim) { corner[dim] = corners.at(0, blockIdx.x, dim); });
    const auto load = [&](const auto& tensor) {
      if (threadIdx.x == 0) tensor.prefetch(corner);
      __syncwarp();
      PipelineProducer(pipeline).push(tensor, corner);
    };
    if constexpr (Config::ragged) load(rows_of(from, Range{begin, end}));
    else load(from);
    if constexpr (warps > 1) sync_copies();
    PipelineConsumer<Shared> reader(pipeline);
    reader.wait();
    dump(tiles.matrix(blockIdx.x), reader.tile());
  }
};

template <class Config>
struct WordLoad {
  static constexpr int threads = warp_threads;
  using Tile = SharedTile<float, 3, 40>;
  using Shared = Pipeline<Tile, 1>;

  static VIDRIAL_FN void run(Shared& pipeline, Global<const float, 2> from, Global<float, 2> to) {
    if (threadIdx.x == 0) pipeline.init(1);
    __syncthreads();
    PipelineProducer(pipeline).push_together(0, {}, [&](Tile& tile, arch::Barrier& done) {
      load_async(tile.view(), from.matrix(), done);
    });
    PipelineConsumer<Shared> reader(pipeline);
    reader.wait();
    dump(to.matrix(), reader.tile());
  }
};

// Each result is one operation on the 64 x 64 tile at (1, 8) of x.
template <class Config>
struct Fragments {
  using T = typename Config::dtype;
  using P = conditional_t<Config::mma, MmaPartition<64, 64>, RowMajorPartition<64, 64, 16, 8, 8>>;
  static constexpr int threads = P::threads;
  using Shared = SharedTile<T, 64, 64>;

  static VIDRIAL_FN void run(Shared& shared, Global<const T, 4, 8> x, Global<T, 3, 8> tiles,
                             Global<float, 2> by_row, Global<float, 2, 2> total) {
    Fragment<T, P> tile, other;
    const auto view = x.matrix(0, 0).from(1, 8);
    load(tile, view, T(-2.f));
    store(tiles.matrix(0), tile);
    load(other, x.folded(0, Range{1, 3}, 20));
    store(tiles.matrix(1), other);

    store(shared.view(), tile);
    __syncthreads();
    load(other, shared.view());
    store(tiles.matrix(2), other);
    load(other, shared.view().transposed());
    store(tiles.matrix(3), other);

    auto wide = convert<float>(tile);
    store_rows<P>(by_row.column(0), reduce_rows(wide, Sum{}));
    store_rows<P>(by_row.column(1), reduce_rows(wide, Max{}));
    add_to(total.matrix(), wide), add_to(total.matrix(), wide);
    scale_rows(wide, load_rows<P>(by_row.column(2)));
    fill_to_column(wide, 7.f, [](int row) { return row - 3; });
    fill_from_column(wide, 9.f, [](int row) { return row + 5; });
    store(tiles.matrix(4), convert<T>(wide));
    if (warp_index() == 0) fill(tiles.matrix(5).from(3, 16), T(1.f));
  }
};

// A row that spans the warps of a block.
template <class Config>
struct WideReduction {
  using P = RowMajorPartition<2, 256, 1, 128, 2>;
  static constexpr int threads = P::threads;

  static VIDRIAL_FN void run(Global<const float, 2> x, Global<float, 2> by_row) {
    Fragment<float, P> tile;
    load(tile, x.matrix());
    store_rows<P>(by_row.column(0), reduce_rows(tile, Sum{}));
    store_rows<P>(by_row.column(1), reduce_rows(tile, Max{}));
  }
};

template <class Config>
struct Widening {
  using T = typename Config::dtype;
  static constexpr int threads = warpgroup_threads;

  static VIDRIAL_FN void run(Global<const T, 2> from, Global<T, 2, 8> to) {
    MmaFragment<T, 48> tile;
    load(tile, from.matrix());
    store(to.matrix(), widen(tile));
  }
};

// Rounds floats to e4m3, and widens e4m3 to floats.
template <class Config>
struct Fp8Conversions {
  static constexpr int threads = warpgroup_threads;

  static VIDRIAL_FN void run(Global<const float, 2> floats, Global<float8_e4m3, 2> rounded,
                             Global<const float8_e4m3, 2> bytes, Global<float, 2> widened) {
    Fragment<float, RowMajorPartition<16, 256, 4, 32, 4>> x;
    Fragment<float8_e4m3, typename decltype(x)::Partition> y;
    load(x, floats.matrix()), store(rounded.matrix(), convert<float8_e4m3>(x));
    load(y, bytes.matrix()), store(widened.matrix(), convert<float>(y));
  }
};

// 40 columns go to (8, 16) of a matrix, or of its first 30 rows.
template <class Config>
struct Output {
  static constexpr int threads = warpgroup_threads, cols = 40;
  using T = typename Config::dtype;
  using Writer = conditional_t<Config::staged, StagedOutput<T, 2, cols, 1, Config::ragged>,
                               DirectOutput<T, 2, cols, true>>;
  struct Shared {
    typename Writer::Shared tiles;
  };

  static VIDRIAL_FN void run(Shared& shared, Global<const float, 2> from,
                             const typename Writer::Tensor& to) {
    if constexpr (Config::staged) {
      for (auto& x : shared.tiles[0].data) x = not_a_number;
      __syncthreads();
    }
    Accumulator<cols> sums;
    load(sums, from.matrix());
    const int corner[] = {8, 16};
    if constexpr (Config::ragged) {
      Writer::write(rows_of(to, Range{0, 30}), corner, sums, shared.tiles, 0);
    } else {
      Writer::write(to, corner, sums, shared.tiles, 0);
    }
    Writer::wait();
  }
};

// Products of parts of tiles: a is the second half of its columns, and b 24 of its rows too.
template <class Config>
struct Products {
  static constexpr int threads = warpgroup_threads;
  struct Shared {
    SharedTile<bfloat16, 64, 64> a;
    SharedTile<bfloat16, 192, 64> b;
  };

  static VIDRIAL_FN void run(Shared& shared, Global<const bfloat16, 2> a,
                             Global<const bfloat16, 2> b, Global<float, 3> c) {
    MmaFragment<bfloat16, 64> part;
    load(part, a.matrix()), store(shared.a.view(), part);
    load(part, b.matrix()), store(shared.b.view().template row_group<64>(0), part);
    arch::fence_shared_for_async();
    __syncthreads();
    const auto left = shared.a.view().template col_group<32>(1);
    const auto right = shared.b.view().template row_group<24>(1).template col_group<32>(1);

    Accumulator<24> sums;
    fill(sums, not_a_number);
    gemm(sums, left, right), gemm_wait(sums), store(c.matrix(0), sums);
    gemm_add(sums, left, right), gemm_wait(sums), store(c.matrix(1), sums);
    gemm_add_each<1>([&](int) -> auto& { return sums; }, [&](int) { return left; }, right);
    store(c.matrix(2), sums);
    fill(sums, not_a_number);
    gemm_add(sums, left, right, false), gemm_wait(sums), store(c.matrix(3), sums);
  }
};

// a b^T in float32, with a plain, transposed and in registers, and b plain and transposed.
template <class Config>
struct FloatProducts {
  static constexpr int threads = warpgroup_threads, depth = Config::depth;
  struct Shared {
    SharedTile<float, 64, depth> a;
    SharedTile<float, depth, 64> a_transposed;
    SharedTile<float, 48, depth> b;
    SharedTile<float, 2 * depth, 24> b_transposed;
  };

  template <class View>
  static VIDRIAL_FN View filled(View view, GlobalView<const float, 1> from) {
    for (int i = threadIdx.x; i < from.rows * depth; i += threads) {
      const Place p{i / depth, i % depth};
      *detail::shared_pointer<float>(view, p) = from[p];
    }
    return view;
  }

  static VIDRIAL_FN void run(Shared& shared, Global<const float, 2> a, Global<const float, 2> b,
                             Global<float, 4> c) {
    const auto a0 = filled(shared.a.view(), a.matrix());
    const auto a1 = shared.a_transposed.view().transposed();
    const auto b0 = filled(shared.b.view().template row_group<24>(1), b.matrix());
    const auto b1 =
        filled(shared.b_transposed.view().transposed().template col_group<depth>(1), b.matrix());
    MmaFragment<float, depth> a2;
    __syncthreads();
    load(a2, a0), store(a1, a2), fill(a2, 0.f);
    __syncthreads();
    load(a2, a1);

    int form = 0;
    const auto multiply = [&](auto& left, auto right) {
      Accumulator<24> sums;
      fill(sums, not_a_number);
      gemm(sums, left, right), gemm_wait(sums), store(c.matrix(0, form), sums);
      gemm_add<Precision::high>(sums, left, right, false), store(c.matrix(1, form++), sums);
    };
    multiply(a0, b0), multiply(a1, b0), multiply(a2, b0);
    multiply(a0, b1), multiply(a1, b1), multiply(a2, b1);
  }
};

// Row i of `to` is one built-in or instruction, of each thread's words a and b.
template <class Config>
struct Instructions {
  static constexpr int threads = 2 * warp_threads;

  static VIDRIAL_FN void run(Global<const int, 2> from, Global<int, 2> to, Global<int, 1> totals) {
    const int own = threadIdx.x, a = from.matrix()[{0, own}], b = from.matrix()[{1, own}];
    const float x = __int_as_float(from.matrix()[{2, own}]);
    const float y = __int_as_float(from.matrix()[{3, own}]);
    const unsigned half = lane_index() < 16 ? 0xffff : 0xffff0000;
    const uint32_t pair = arch::pack<bfloat16>(x, y);
    int row = 0;
    const auto put = [&](int value) { to.matrix()[{row++, own}] = value; };

    put(__shfl_sync(~0u, a, b & 31));
    put(__shfl_sync(~0u, a, 11, 8));
    put(__shfl_up_sync(~0u, a, 3, 16));
    put(__shfl_down_sync(~0u, a, 5, 8));
    put(__shfl_xor_sync(~0u, a, 9, 8));
    put(lanes_where(a < 0));
    put(__reduce_add_sync(half, a >> 8));
    put(__reduce_min_sync(~0u, a));
    put(__reduce_max_sync(~0u, unsigned(a)));
    put(__syncthreads_count(a < 0));
    put(arch::named_barrier_any(3, threads, own == 40));
    put(arch::elect_one());
    put(__byte_perm(a, b, 0x7152));
    put(arch::add_byte(7, 30001, a, 3) + arch::add_byte(0, 5, a, 0));
    put(__funnelshift_r(a, b, 37));
    put(100 * __clz(a & 0xff0) + __ffs(a & 0xff0));
    put(arch::select_bits(0xff00f0f, a, b));
    put(arch::repeat_half(a, true));
    put(pair);
    put(arch::pack<float16>(x, y));
    put(arch::multiply_pairs(pair, arch::pack<bfloat16>(1.3f, -0.7f)));
    put(__float_as_int(arch::unpack<float16>(a & 0xbfffffff, true)));
    put(__float_as_int(__fadd_rd(x, y)));
    put(__float_as_int(fast_exp2(4 * own - 140.f)));
    int* total = totals.row().origin;
    atomicAdd(total, a >> 8), atomicMin(total + 1, a), atomicMax(total + 2, a);
  }
};

// Each block waits for the one before it, which has started no later.
template <class Config>
struct Chain {
  static constexpr int threads = 1;

  static VIDRIAL_FN void run(Global<int, 1> sums) {
    volatile int* own = sums.row().origin + blockIdx.x;
    if (own[0] == 0) {
      while (own[0] == 0) {
      }
    }
    own[1] = own[0] + blockIdx.x;
  }
};

// Each block increments three times. The last to arrive adds up what all wrote.
template <class Config>
struct Counting {
  static constexpr int threads = 1;

  static VIDRIAL_FN void run(const Counters& counters, Global<int, 2> counts,
                             Global<int, 1> total) {
    const Counter queue(counters, 0, 3 * gridDim.x), users(counters, 1, gridDim.x);
    queue.open(), users.open();
    unroll<3>([&](int i) { counts.matrix()[{int(blockIdx.x), i}] = queue.fetch_increment(); });
    if (!users.arrive()) return;
    for (int i = 0; i < 3 * gridDim.x; ++i) total.row()[{0, 0}] += counts.matrix()[{i / 3, i % 3}];
  }
};

// The producer sends numbers, which two consumers deal between them and log in rotation.
template <class Config>
struct Rotation {
  using Roles = WarpRoles<2>;
  using Numbers = Pipeline<Absent, 2, int>;
  using Shared = Parts<Absent, Numbers, int>;
  static constexpr int threads = Roles::threads, count = 10;
  static_assert(sizeof(Shared) == sizeof(Parts<Numbers, int>));

  static VIDRIAL_FN void run(Shared& shared, Global<int, 2> log, Global<int, 1> spares) {
    Numbers& pipeline = shared.part<1>();
    volatile int& logged = shared.part<2>();
    if (threadIdx.x == 0) pipeline.init(warpgroup_threads / warp_threads), logged = 0;
    __syncthreads();
    const auto produce = [&] {
      PipelineProducer numbers(pipeline);
      for (int i = 0; i < count; ++i) numbers.push_metadata(100 + i);
    };
    const auto consume = [&](int warpgroup) {
      PipelineConsumer<Numbers, 2> numbers(pipeline, warpgroup);
      const PingPong<2> ping_pong(warpgroup);
      for (int i = 0; i < count / 2; ++i) {
        numbers.wait(), ping_pong.wait();
        if (threadIdx.x % warpgroup_threads == 0) {
          log.matrix()[{logged, 0}] = warpgroup, log.matrix()[{logged, 1}] = numbers.metadata();
          logged = logged + 1;
        }
        numbers.pop(), ping_pong.arrive();
      }
    };
    Roles::split(produce, consume, [&](int spare) { spares.row()[{0, spare}] = spare; });
  }
};

// Counts how often each step of each problem is visited, by either schedule.
template <class Config>
struct LiveSchedules {
  static constexpr int threads = warp_threads, reductions = 2;
  struct Problem {
    unsigned size;
    VIDRIAL_FN unsigned steps() const { return max(size, 1u); }
  };

  static VIDRIAL_FN void run(Integers<1> sizes, Global<int, 3> visits, Global<int, 1> falls) {
    const int problems = visits.size(1), capacity = visits.size(2);
    const auto size = [&](int i) { return unsigned(sizes.live_size(i, capacity)); };
    const auto visit = [&](int plane, Place p) {
      if (lane_index() == 0) atomicAdd(&visits.matrix(plane)[p], 1);
    };
    for_each_round_robin(Worker::in_grid(0, 1), problems, size,
                         [&](Job job) { visit(0, {job.problem, job.tile}); });
    const auto describe = [&](int i) { return Problem{size(i)}; };
    stream_k(problems, reductions, describe, MergeCost{1, 0.5f}, [&](Piece piece, Problem) {
      for (int step = piece.steps.begin; step < piece.steps.end; ++step)
        visit(1 + piece.reduction, {piece.problem, step});
    });
    if (blockIdx.x == 0) {
      for (int i = 0; i < problems; ++i) falls.row()[{0, i}] = sizes.falls(i + 1, capacity);
    }
  }
};
