// The search for a row's bits. Its last windows share bits with its first, so a path through the trellis must
// end in the state that it starts from: the state at the ring's seam.
// Needs: Trellis.

template <class Metrics>
class Viterbi {
 public:
  static constexpr int kRows = Metrics::kRows;
  using Targets = Trellis<Metrics>::Targets;
  using States = Trellis<Metrics>::States;

  // Some of the lanes.
  struct Rows {
    std::array<uint8_t, kRows> lanes;
    int count = 0;

    const uint8_t* begin() const { return lanes.data(); }
    const uint8_t* end() const { return lanes.data() + count; }
    void add(int lane) { lanes[count++] = lane; }

    template <class Wanted>
    void keep(const Wanted& wanted) {
      int kept = 0;
      for (const int lane : *this) lanes[kept] = lane, kept += wanted(lane);
      count = kept;
    }
  };

  Viterbi(const Codec& codec, const Search& search)
      : width_(codec.width), lead_(std::min(search.seam, width_)), trellis_(codec), path_(width_ + 1) {}

  // targets: [width]. Returns those of `rows` that have their path. The others must stay for one more run.
  Rows run(const Targets* targets, Rows rows) {
    if (lead_) {
      // Paths that start anywhere, a little before the seam, settle on a state there.
      trellis_.start_anywhere();
      advance<false>(targets, width_ - lead_, width_);
    } else {
      pinned_.fill(true);
      seams_ = best_seams(targets);
    }
    trellis_.pin(seams_, pinned_);
    advance<true>(targets, 0, width_);

    Rows free, bound;
    for (const int lane : rows) (pinned_[lane] ? bound : free).add(lane);
    trace_back<false>(trellis_.best_states(), free);
    for (const int lane : free) seams_[lane] = path_[0][lane];
    // Paths to different ends mostly start alike. If the one to the seam does not, search again from there.
    trace_back<true>(seams_, free);
    trace_back<false>(seams_, bound);
    rows.keep([&](int lane) { return !(pinned_[lane] = !pinned_[lane] && path_[0][lane] != seams_[lane]); });
    return rows;
  }

  // The state before value t. Its low bits are that value's symbol.
  const States& path(int t) const { return path_[t]; }

 private:
  static constexpr int kRefundEvery = 4;  // steps

  template <bool Remember>
  void advance(const Targets* targets, int begin, int end) {
    for (int t = begin; t < end; ++t) {
      if (t % kRefundEvery == 0) trellis_.refund();
      trellis_.template step<Remember>(targets[t], t);
    }
  }

  // A short ring gives them no room to settle, so try every state.
  States best_seams(const Targets* targets) {
    States best{}, tried;
    std::array<int32_t, kRows> least;
    least.fill(INT32_MAX);
    for (int state = 0; state < trellis_.states; ++state) {
      tried.fill(state);
      trellis_.pin(tried, pinned_);
      int32_t refunded[kRows] = {};
      for (int t = 0; t < width_; ++t) {
        if (t % kRefundEvery == 0) {
          const auto refund = trellis_.refund();
          for (int lane = 0; lane < kRows; ++lane) refunded[lane] += refund[lane];
        }
        trellis_.template step<false>(targets[t], t);
      }
      for (int lane = 0; lane < kRows; ++lane)
        if (const int32_t cost = refunded[lane] + trellis_.metric(state, lane); cost < least[lane])
          least[lane] = cost, best[lane] = state;
    }
    return best;
  }

  // Lanes are the inner loop, so that their cache misses overlap. `Joining` stops at the path that is there.
  template <bool Joining>
  void trace_back(const States& last, Rows rows) {
    for (const int lane : rows) path_[width_][lane] = last[lane];
    for (int t = width_ - 1; t >= 0 && rows.count; --t)
      rows.keep([&](int lane) {
        const uint16_t state = trellis_.state_before(t, path_[t + 1][lane], lane);
        return std::exchange(path_[t][lane], state) != state || !Joining;
      });
  }

  const int width_, lead_;
  Trellis<Metrics> trellis_;
  std::vector<States> path_;  // [width + 1]
  States seams_{};
  std::array<bool, kRows> pinned_{};  // its seam is known, and its paths start there
};
