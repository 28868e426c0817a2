// Tail-biting Viterbi search with one row in each 16-bit lane, so that no lane ever needs another.
// Needs: Lanes, add_saturated, subtract_saturated, multiply_high.
//
// The state before value t is the window's first L - K bits. Dropping the window's first K bits, which are
// symbol t, gives the next state. So the 2^K neighbours 2^K g + j all lead to the 2^K states g + n groups.
// A metric's low K bits hold j, which lets one `min` choose a path and remember the choice.

constexpr int kLanes = sizeof(Lanes) / sizeof(int16_t);
using Words = uint16_t __attribute__((vector_size(sizeof(Lanes))));

// std::vector ignores the alignment of a bare vector type.
struct alignas(sizeof(Lanes)) Slot {
  Lanes lanes;
};

inline Lanes splat(int value) { return Lanes{} + int16_t(value); }
inline Lanes shift_left(Lanes value, int bits) { return Lanes(Words(value) << bits); }

template <int K>
class Viterbi {
 public:
  // Targets have this many steps per unit of the alphabet. Finer codes need finer costs.
  static constexpr int kResolution = std::min(256, 32 << K);

  Viterbi(const Codec& codec, const Search& search)
      : width_(codec.width), states_(1 << (codec.window_bits - K)), groups_(states_ / kBranches),
        seam_(std::min(search.seam, width_)), metrics_(states_), spare_(states_),
        decisions_(size_t(width_) * states_ / kPerWord) {
    for (int label = 0; label < kLabels; ++label)
      points_[label].lanes = splat(codec.alphabet[label] * kResolution);
    for (int group = 0; group < groups_; ++group)
      for (int n = 0; n < kBranches; ++n)
        for (int j = 0; j < kBranches; ++j)
          cost_offsets_.push_back(codec.label(n * states_ + group * kBranches + j) * sizeof(Slot));
  }

  // targets: [width]; symbols: [width][lanes].
  void run(const Slot* targets, uint8_t* symbols) {
    // The best path from a state at the seam back to itself closes the ring.
    const States seam = seam_ ? likely_seam(targets, symbols) : best_seam(targets);
    start(kCeiling);
    for (int lane = 0; lane < kLanes; ++lane) metrics_[seam[lane]].lanes[lane] = kFloor;
    for (int t = 0; t < width_; ++t) step<true>(targets[t].lanes, t);
    trace_back(seam, width_, symbols);
  }

 private:
  using States = std::array<uint16_t, kLanes>;

  static constexpr int kBranches = 1 << K;
  static constexpr int16_t kTag = kBranches - 1;
  static constexpr int kPerWord = K == 3 ? 4 : 16 / K;                 // decisions in a 16-bit word
  static constexpr int kUnrolled = std::max(1, kPerWord / kBranches);  // groups that fill whole words
  static constexpr int16_t kFloor = INT16_MIN, kCeiling = INT16_MAX;

  // Paths that start anywhere, a little before the seam, settle on a state there.
  States likely_seam(const Slot* targets, uint8_t* symbols) {
    start(kFloor);
    for (int t = width_ - seam_; t < width_; ++t) step<false>(targets[t].lanes, t);
    for (int t = 0; t < seam_; ++t) step<true>(targets[t].lanes, t);
    return trace_back(best_states(), seam_, symbols);
  }

  // A short ring gives them no room to settle, so try every state.
  States best_seam(const Slot* targets) {
    States best{};
    std::array<int32_t, kLanes> least;
    least.fill(INT32_MAX);
    for (int state = 0; state < states_; ++state) {
      start(kCeiling);
      metrics_[state].lanes = splat(kFloor);
      int32_t refunded[kLanes] = {};
      for (int t = 0; t < width_; ++t) {
        for (int lane = 0; lane < kLanes; ++lane) refunded[lane] += lowest_[lane] >> K;
        step<false>(targets[t].lanes, t);
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        const int32_t cost = refunded[lane] + (metrics_[state].lanes[lane] >> K);
        if (cost < least[lane]) least[lane] = cost, best[lane] = state;
      }
    }
    return best;
  }

  void start(int16_t metric) {
    for (Slot& slot : metrics_) slot.lanes = splat(metric);
    lowest_ = splat(kFloor);
  }

  template <bool Remember>
  void step(Lanes target, int t) {
    // Costs also take back what the best path paid last step, which keeps metrics near the floor.
    const Lanes refund = Lanes(Words(lowest_ & splat(~kTag)) - Words(splat(kFloor)));
    Slot costs[kLabels];
    for (int label = 0; label < kLabels; ++label) {
      const Lanes miss = subtract_saturated(target, points_[label].lanes);
      const Lanes cost = minimum(multiply_high(miss, miss), splat(kCeiling >> K));
      costs[label].lanes = subtract_saturated(shift_left(cost, K), refund);
    }

    const char* cost_bytes = reinterpret_cast<const char*>(costs);
    const uint16_t* offsets = cost_offsets_.data();
    const Slot* before = metrics_.data();
    Slot* after = spare_.data();
    Slot* decisions = decisions_.data() + size_t(t) * states_ / kPerWord;
    const size_t groups = groups_;
    Lanes lowest = splat(kCeiling), word{};
    for (size_t done = 0; done < groups; done += kUnrolled) {
#pragma GCC unroll 8
      for (int group = 0; group < kUnrolled; ++group, before += kBranches, ++after) {
        Lanes from[kBranches];
#pragma GCC unroll 16
        for (int j = 0; j < kBranches; ++j) from[j] = (before[j].lanes & splat(~kTag)) | splat(j);
#pragma GCC unroll 16
        for (int n = 0; n < kBranches; ++n) {
          Lanes best{};
#pragma GCC unroll 16
          for (int j = 0; j < kBranches; ++j) {
            const Lanes path =
                add_saturated(from[j], reinterpret_cast<const Slot*>(cost_bytes + *offsets++)->lanes);
            best = j ? minimum(best, path) : path;
          }
          after[n * groups].lanes = best;
          lowest = minimum(lowest, best);
          if constexpr (Remember) {
            const int position = (group * kBranches + n) % kPerWord;
            word = position ? shift_left(word, K) | (best & kTag) : best & kTag;
            if (position == kPerWord - 1) decisions++->lanes = word;
          }
        }
      }
    }
    lowest_ = lowest;
    metrics_.swap(spare_);
  }

  States best_states() const {
    Lanes best{};
    for (int state = states_ - 1; state >= 0; --state) {
      const Lanes wins = metrics_[state].lanes == lowest_;
      best = (wins & splat(state)) | (~wins & best);
    }
    return load<States>(&best);
  }

  // Lanes are the inner loop, so that their cache misses overlap. Returns the states before value 0.
  States trace_back(States states, int steps, uint8_t* symbols) const {
    const unsigned group_bits = std::countr_zero(unsigned(groups_)), group_mask = groups_ - 1,
                   state_mask = states_ - 1;
    for (int t = steps - 1; t >= 0; --t) {
      const Slot* decisions = decisions_.data() + size_t(t) * states_ / kPerWord;
      for (int lane = 0; lane < kLanes; ++lane) {
        const unsigned state = states[lane], index = (state & group_mask) << K | state >> group_bits;
        const unsigned word = uint16_t(decisions[index / kPerWord].lanes[lane]);
        const unsigned symbol = word >> K * (kPerWord - 1 - index % kPerWord) & kTag;
        symbols[t * kLanes + lane] = symbol;
        states[lane] = (state << K | symbol) & state_mask;
      }
    }
    return states;
  }

  const int width_, states_, groups_, seam_;
  Slot points_[kLabels];
  Lanes lowest_;                        // of metrics_
  std::vector<uint16_t> cost_offsets_;  // in bytes, for each window in the order that step() visits them
  std::vector<Slot> metrics_, spare_;   // [states]
  std::vector<Slot> decisions_;         // [width][states / kPerWord]
};
