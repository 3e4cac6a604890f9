// Kernels that do nothing but publish what the core derives, so that a host can check it.
#include <vidrial/debug.cuh>

using namespace vidrial;

template <class Config>
struct Layouts {
  static constexpr int threads = 128;
  using Coalesced = RowMajorPartition<32, 128, 16, 8, 4>;
  using Mma = MmaPartition<64, 48>;

  static VIDRIAL_FN void run(Global<float, 1>, int, double, const Tma<const float16, 3, 8, 32>&) {}

  template <class P>
  static constexpr int misplaced() {
    int count = 0;
    for (int thread = 0; thread < P::threads; thread += 5) {
      for (int value = 0; value < P::values; value += 5) {
        const Place a = P::origin(thread), b = P::offset(value);
        const int index = typename P::Threads{}(thread) + typename P::Values{}(value);
        count += a.row + b.row + (a.col + b.col) * P::rows != index;
      }
    }
    return count;
  }

  static constexpr void describe(Facts& facts) {
    facts.layout<Fragment<float, Mma>>("mma");
    facts.layout<Fragment<float, Coalesced>>("coalesced");
    facts.layout<SharedTile<bfloat16, 16, 128>>("128");
    facts.layout<SharedTile<bfloat16, 16, 96>>("64");
    facts.layout<SharedTile<float, 16, 24>>("32");
    facts.number("misplaced", misplaced<Mma>() + misplaced<Coalesced>());
    facts.number("mma slots", Mma::slots), facts.number("mma run", Mma::run);
    facts.number("mma sharing", Mma::row_sharing_bits);
    facts.number("coalesced slots", Coalesced::slots),
        facts.number("coalesced run", Coalesced::run);
    facts.number("coalesced sharing", Coalesced::row_sharing_bits);
  }
};

template <class Config>
struct Dealing {
  static constexpr int threads = 32, jobs = Config::problems * Config::tiles;
  using Schedule = conditional_t<Config::balanced, BalancedScheduler, InOrderScheduler>;

  static VIDRIAL_FN void run(int) {}

  static constexpr void describe(Facts& facts) {
    int dealt[jobs] = {}, once = 0, longest = 0, idle = 0;
    for (int block = 0; block < Config::blocks; ++block) {
      Schedule schedule(Config::problems, Config::tiles, block, Config::blocks);
      int cost = 0;
      while (const Job job = schedule.next()) {
        ++dealt[job.problem * Config::tiles + job.tile];
        cost += Config::balanced ? job.tile + 1 : 1;
      }
      longest = cost > longest ? cost : longest;
      idle += cost == 0;
    }
    for (const int times : dealt) once += times == 1;
    facts.number("once", once), facts.number("longest", longest), facts.number("idle", idle);
  }
};

// The block that comes free first takes the next job.
template <class Config>
struct Drawing {
  static constexpr int threads = 32, jobs = Config::problems * Config::tiles;

  static VIDRIAL_FN void run(int) {}

  static constexpr void describe(Facts& facts) {
    int drawn[jobs] = {}, busy[Config::blocks] = {}, once = 0, longest = 0, number = 0;
    while (const Job job = lpt_order(number++, Config::problems, Config::tiles, Config::blocks)) {
      ++drawn[job.problem * Config::tiles + job.tile];
      int* first = busy;
      for (int& until : busy) first = until < *first ? &until : first;
      *first += job.tile + 1;
      longest = *first > longest ? *first : longest;
    }
    for (const int times : drawn) once += times == 1;
    int late = 0;
    for (int block = 0; block < Config::blocks; ++block)
      late += bool(lpt_order(jobs + block, Config::problems, Config::tiles, Config::blocks));
    facts.number("once", once), facts.number("longest", longest), facts.number("late", late);
  }
};

template <class Config>
struct Printing {
  static constexpr int threads = 32;
  using Piece = Fragment<float, RowMajorPartition<8, 8, 8, 4, 2>>;
  using Shared = SharedTile<float, 8, 8>;

  static VIDRIAL_FN void run(Shared& shared, Global<const float, 2> from) {
    Piece x;
    load(x, from.matrix());
    store(shared.view(), x);
    __syncthreads();
    print_layout<Piece>("Piece");
    print("x", x, 5);
    print("tile", shared.view().transposed());
  }
};
