// Viterbi steps with one row in each lane, so that no lane ever needs another.
// Needs: Lanes, Words, Bytes, minimum, add_saturated, subtract_saturated, multiply_high, pack, flag_equal.
//
// The state before value t is the window's first L - K bits. Dropping the window's first K bits, which are
// symbol t, gives the next state. So the 2^K neighbours 2^K g + j all lead to the 2^K states g + n groups.

constexpr int kLanes = sizeof(Lanes) / sizeof(int16_t);

// std::vector ignores the alignment of a bare vector type.
template <class Vector>
struct alignas(sizeof(Lanes)) Slot {
  Vector lanes;
};

// 16-bit path metrics. Their low K bits hold j, which lets one `min` choose a path and remember the choice.
template <int K>
struct FineMetrics {
  using Vector = Words;
  using Lane = uint16_t;
  static constexpr int kBits = K, kRows = kLanes, kTagBits = K;
  static constexpr int kResolution = std::min(256, 32 << K);  // steps of a target per unit of the alphabet
  static constexpr int kLargestTarget = INT16_MAX;

  static int place_of(int lane) { return lane; }

  static Words cost(const Lanes* targets, Lanes point) {
    const Lanes miss = subtract_saturated(*targets, point);
    return minimum(Words(multiply_high(miss, miss)), ~Words{} >> K) << K;
  }

  static Words tagged(Words metric, uint16_t j) { return (metric & uint16_t(UINT16_MAX << K)) | j; }

  // Returns the first best of 2^K paths, and notes which it is in the `position`th K bits of `choices`.
  static Words choose(const auto& path, Words& choices, int position) {
    Words best = path(0);
#pragma GCC unroll 16
    for (int j = 1; j < 1 << K; ++j) best = minimum(best, path(j));
    choices |= (best & uint16_t((1 << K) - 1)) << K * position;
    return best;
  }
  static constexpr int kInverted = 0;

  static bool may_have_saturated(std::span<const int16_t>, const int8_t*) { return false; }
};

// 8-bit path metrics, for twice the rows. They have no room for a tag, nor for a far outlier's cost.
template <int K>
struct CoarseMetrics {
  using Vector = Bytes;
  using Lane = uint8_t;
  static constexpr int kBits = K, kRows = 2 * kLanes, kTagBits = 0;
  static constexpr int kResolution = 20 * K, kLargestTarget = (K == 1 ? 200 : 160) * kResolution;
  static constexpr int kFarMiss = 3200;  // costs 156

  // pack() takes 8 lanes from each of its arguments in turn.
  static int place_of(int lane) { return lane / 8 % 2 * kLanes + lane / 16 * 8 + lane % 8; }

  static Bytes cost(const Lanes* targets, Lanes point) {
    const Lanes first = targets[0] - point, second = targets[1] - point;
    return pack(multiply_high(first, first), multiply_high(second, second));
  }

  static Bytes tagged(Bytes metric, int) { return metric; }

  // A tournament, with a flag for each round that the earlier path won.
  static Bytes choose(const auto& path, Bytes& choices, int position) {
    const Bytes first = path(0), early = minimum(first, path(1));
    if constexpr (K == 1) {
      choices = flag_equal(choices, position, first, early);
      return early;
    } else {
      const Bytes third = path(2), best = minimum(early, minimum(third, path(3)));
      choices = flag_equal(choices, 2 * position, early == best ? first : third, best);
      choices = flag_equal(choices, 2 * position + 1, early, best);
      return best;
    }
  }
  static constexpr int kInverted = (1 << K) - 1;

  // Where every path saturates, the choice is blind, and some value is missed by far.
  static bool may_have_saturated(std::span<const int16_t> targets, const int8_t* points) {
    int16_t worst = 0;
    for (size_t t = 0; t < targets.size(); ++t)
      worst = std::max<int16_t>(worst, std::abs(targets[t] - points[t] * kResolution));
    return worst > kFarMiss;
  }
};

template <class Metrics>
class Trellis {
  using Vector = Metrics::Vector;
  using Lane = Metrics::Lane;

 public:
  static constexpr int K = Metrics::kBits, kRows = Metrics::kRows;
  using States = std::array<uint16_t, kRows>;
  struct alignas(sizeof(Lanes)) Targets {  // one value of each row
    Lanes vectors[kRows / kLanes];

    void set(int lane, int16_t value) {
      store(reinterpret_cast<int16_t*>(vectors) + Metrics::place_of(lane), value);
    }
  };

  explicit Trellis(const Codec& codec)
      : states(1 << (codec.window_bits - K)), groups_(states / kBranches), metrics_(states), spare_(states),
        choices_(std::make_unique_for_overwrite<Slot<Vector>[]>(size_t(codec.width) * states / kPerLane)) {
    for (int label = 0; label < kLabels; ++label)
      points_[label].lanes = Lanes{} + int16_t(codec.alphabet[label] * Metrics::kResolution);
    for (int group = 0; group < groups_; ++group)
      for (int n = 0; n < kBranches; ++n)
        for (int j = 0; j < kBranches; ++j)
          cost_offsets_.push_back(codec.label(n * states + group * kBranches + j) * sizeof(Vector));
  }

  void start_anywhere() { std::ranges::fill(metrics_, Slot<Vector>{}); }

  // In the `pinned` lanes, forget all paths and start from one state.
  void pin(const States& first, const std::array<bool, kRows>& pinned) {
    Vector barred;
    for (int lane = 0; lane < kRows; ++lane) barred[lane] = pinned[lane] ? -1 : 0;
    for (Slot<Vector>& slot : metrics_) slot.lanes |= barred;
    for (int lane = 0; lane < kRows; ++lane)
      if (pinned[lane]) metrics_[first[lane]].lanes[lane] = 0;
  }

  template <bool Remember>
  void step(const Targets& targets, int t) {
    Slot<Vector> costs[kLabels];
    for (int label = 0; label < kLabels; ++label)
      costs[label].lanes = Metrics::cost(targets.vectors, points_[label].lanes);

    const char* cost_bytes = reinterpret_cast<const char*>(costs);
    const uint16_t* offsets = cost_offsets_.data();
    const Slot<Vector>* before = metrics_.data();
    Slot<Vector>*after = spare_.data(), *choices = choices_.get() + size_t(t) * states / kPerLane;
    const size_t groups = groups_;
    Vector chosen{};
    for (size_t done = 0; done < groups; done += kUnrolled) {
#pragma GCC unroll 8
      for (int group = 0; group < kUnrolled; ++group, before += kBranches, ++after) {
        Vector from[kBranches];
#pragma GCC unroll 16
        for (int j = 0; j < kBranches; ++j) from[j] = Metrics::tagged(before[j].lanes, j);
#pragma GCC unroll 16
        for (int n = 0; n < kBranches; ++n, offsets += kBranches) {
          const auto path = [&](int j) {
            return add_saturated(from[j],
                                 reinterpret_cast<const Slot<Vector>*>(cost_bytes + offsets[j])->lanes);
          };
          const int position = (group * kBranches + n) % kPerLane;
          if (position == 0) chosen = Vector{};
          after[n * groups].lanes = Metrics::choose(path, chosen, position);
          if (Remember && position == kPerLane - 1) choices++->lanes = chosen;
        }
      }
    }
    metrics_.swap(spare_);
  }

  // Takes what the best path has paid off every path, so that few saturate. Returns it.
  Vector refund() {
    Vector lowest = ~Vector{};
    for (const Slot<Vector>& slot : metrics_) lowest = minimum(lowest, slot.lanes);
    lowest = Metrics::tagged(lowest, 0);
    for (Slot<Vector>& slot : metrics_) slot.lanes -= lowest;
    return lowest >> Metrics::kTagBits;
  }

  int metric(int state, int lane) const { return metrics_[state].lanes[lane] >> Metrics::kTagBits; }

  // The first of each lane's best. Lanes count runs of states and places in a run apart, as they may be
  // bytes.
  States best_states() const {
    Vector lowest = ~Vector{}, run{}, place{};
    for (int state = 0; state < states; ++state) {
      const Vector metric = Metrics::tagged(metrics_[state].lanes, 0);
      const Lane own_run = state / 256, own_place = state % 256;
      run = metric < lowest ? own_run : run, place = metric < lowest ? own_place : place;
      lowest = minimum(lowest, metric);
    }
    States best;
    for (int lane = 0; lane < kRows; ++lane) best[lane] = run[lane] * 256 + place[lane];
    return best;
  }

  // The state before value t, on the best path that is in `state` after it.
  uint16_t state_before(int t, unsigned state, int lane) const {
    const unsigned index = (state << K | state >> group_bits_) & (states - 1);
    const unsigned chosen = choices_[(size_t(t) * states + index) / kPerLane].lanes[lane];
    const unsigned j = (chosen >> K * (index % kPerLane) ^ Metrics::kInverted) % kBranches;
    return (index & -kBranches) | j;
  }

  const int states;

 private:
  static constexpr int kBranches = 1 << K;
  static constexpr unsigned kPerLane = std::bit_floor(8 * sizeof(Lane) / K);  // choices
  static constexpr int kUnrolled = std::max<int>(1, kPerLane / kBranches);    // groups that fill whole lanes

  const int groups_, group_bits_ = std::countr_zero(unsigned(groups_));
  Slot<Lanes> points_[kLabels];
  std::vector<uint16_t> cost_offsets_;  // in bytes, for each window in the order that step() visits them
  std::vector<Slot<Vector>> metrics_, spare_;  // [states]
  std::unique_ptr<Slot<Vector>[]> choices_;    // [width][states / kPerLane]
};
