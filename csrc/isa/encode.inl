// Rows to records. A row is centred; then each level codes what the levels before it left, and stores the
// gain for their sum. A CP row has one level.
// Needs: Viterbi, Expander.

constexpr double kLargestValue = 0x1.f8p127;  // stays finite through rounding to bfloat16

// Sums in one fixed order, so that every instruction set rounds alike.
inline double dot(const double* a, const double* b, int padded_width) {
  double partial[8] = {};
  for (int at = 0; at < padded_width; at += 8)
    for (int i = 0; i < 8; ++i) partial[i] += a[at + i] * b[at + i];
  double sum = 0;
  for (double part : partial) sum += part;
  return sum;
}

template <class Metrics>
class Encoder {
 public:
  static constexpr int K = Metrics::kBits, kRows = Metrics::kRows;

  explicit Encoder(const EncodeJob& job)
      : job_(job), codec_(job.codec), width_(codec_.width), padded_(codec_.chunks() * kChunk),
        viterbi_(codec_, job.search), scratch_(padded_), targets_(width_), octets_(padded_ / 8),
        ring_(codec_.ring_bytes()), points_(padded_) {
    for (Row& row : rows_) row.values.resize(padded_), row.code.resize(padded_), row.targets.resize(width_);
  }

  // take() gives the index of a row in the job, or -1 once there are none left. A lane takes a row as soon as
  // it has finished one, whatever level the others are at. Returns the rows that these metrics cannot code.
  template <class Take>
  std::vector<int64_t> run(const Take& take) {
    for (Rows busy; (busy = refill(take)).count;) {
      const Rows found = viterbi_.run(targets_.data(), busy);
      gather_symbols();
      for (const int lane : found) finish_level(lane);
    }
    return std::move(given_up_);
  }

 private:
  using Rows = Viterbi<Metrics>::Rows;
  using Octets = std::array<uint32_t, kRows>;  // eight symbols of each row

  struct Row {
    int64_t index;  // in the job
    int levels_left = 0;
    std::vector<double> values;  // less the mean, if centred
    std::vector<double> code;    // what the gain multiplies: whole numbers
    std::vector<int16_t> targets;
    bool centred;
    double energy;  // of the values
  };

  double energy(const double* values) const { return dot(values, values, padded_); }
  double* squares(int64_t index) const { return job_.squares + index * (1 + codec_.levels); }

  template <class Take>
  Rows refill(const Take& take) {
    Rows busy;
    for (int lane = 0; lane < kRows; ++lane) {
      Row& row = rows_[lane];
      if (!row.levels_left && (row.index = take()) >= 0) {
        row.levels_left = codec_.levels;
        centre(row);
        aim(lane, row.values.data(), row.energy);
      }
      if (row.levels_left) busy.add(lane);
    }
    return busy;
  }

  // A row is centred only if that shortens it. Zero and tiny rows would otherwise drown in the mean.
  void centre(Row& row) {
    const int64_t index = row.index;
    const float* source = job_.rows + index * width_;
    const float* mean = job_.means.of(job_.first_row + index, width_);
    for (int t = 0; t < width_; ++t) row.values[t] = source[t], scratch_[t] = double(source[t]) - mean[t];
    const double plain = energy(row.values.data()), centred = energy(scratch_.data());
    require(std::isfinite(plain + centred), "a row or a mean is not finite");
    row.centred = centred < plain;
    if (row.centred) row.values.swap(scratch_);
    row.energy = std::min(plain, centred);
    squares(index)[0] = plain;
  }

  // Scales values to the alphabet, and makes them a lane's next targets.
  void aim(int lane, const double* values, double energy) {
    const int width = width_;
    const double wanted_rms = double(job_.search.input_rms) * Metrics::kResolution;
    const double scale = energy > 0 ? wanted_rms / std::sqrt(energy / width) : 0;
    int16_t* rounded = rows_[lane].targets.data();
    for (int t = 0; t < width; ++t)
      rounded[t] = std::clamp(int32_t(values[t] * scale), -Metrics::kLargestTarget, Metrics::kLargestTarget);
    auto* targets = targets_.data();
    for (int t = 0; t < width; ++t) targets[t].set(lane, rounded[t]);
  }

  // The gain and the error come from what a decoder will produce, not from what the search believes.
  void finish_level(int lane) {
    Row& row = rows_[lane];
    const int64_t index = row.index;
    const int level = codec_.levels - row.levels_left--;
    uint8_t* record = job_.records + (index * codec_.levels + level) * codec_.record_bytes();
    write_code(lane, record);
    codec_.unroll(record, ring_.data());
    Expander(codec_).points(ring_.data(), points_.data());
    if (Metrics::may_have_saturated(row.targets, points_.data())) {
      row.levels_left = 0;
      return given_up_.push_back(index);
    }

    // A first level read alone has no weight, which makes its record a CP record.
    const double earlier = level == 0 ? 0 : level == 1 ? codec_.weights[0] : 1;
    const int weight = level == 0 ? 1 : codec_.weights[level];
    double* code = row.code.data();
    int32_t peak = 1;
    for (int t = 0; t < width_; ++t) {
      code[t] = earlier * code[t] + weight * points_[t];
      peak = std::max(peak, std::abs(int32_t(code[t])));
    }

    const double code_energy = std::max(energy(code), 1.0);
    const double fitted = std::max(0.0, dot(row.values.data(), code, padded_) / code_energy);
    const double wanted = job_.search.restore_norm ? std::sqrt(row.energy / code_energy) : fitted;
    const uint16_t stored = to_bfloat16(float(std::min(wanted, kLargestValue / peak)));
    store<uint16_t>(record + codec_.code_bytes(), stored | (row.centred ? kCentred : 0));

    squares(index)[1 + level] = residual(row, from_bfloat16(stored));
    if (row.levels_left) aim(lane, scratch_.data(), residual(row, fitted));
  }

  // Leaves values - gain * code in scratch_, and returns its energy.
  double residual(const Row& row, double gain) {
    for (int t = 0; t < width_; ++t) scratch_[t] = row.values[t] - gain * row.code[t];
    return energy(scratch_.data());
  }

  void gather_symbols() {
    std::ranges::fill(octets_, Octets{});  // symbols past the row's end stay zero
    for (int t = 0; t < width_; ++t)
      for (int lane = 0; lane < kRows; ++lane)
        octets_[t / 8][lane] |= viterbi_.path(t)[lane] % (1u << K) << t % 8 * K;
  }

  void write_code(int lane, uint8_t* record) const {
    const Octets* octets = octets_.data();
    for (int at = 0, bytes = codec_.code_bytes(); at < bytes; at += K, ++octets)
      for (int byte = 0; byte < K && at + byte < bytes; ++byte)
        record[at + byte] = (*octets)[lane] >> 8 * byte;
  }

  const EncodeJob& job_;
  const Codec& codec_;
  const int width_, padded_;
  Viterbi<Metrics> viterbi_;
  Row rows_[kRows];
  std::vector<double> scratch_;
  std::vector<int64_t> given_up_;
  std::vector<typename Viterbi<Metrics>::Targets> targets_;
  std::vector<Octets> octets_;
  std::vector<uint8_t> ring_;
  std::vector<int8_t> points_;
};

template <int K>
void encode_at_rate(EncodeJob& job) {
  const auto from_job = [&] {
    const int64_t index = job.next++;
    return index < job.count ? index : -1;
  };
  // Finer codes need finer costs, and short windows serve the sign codes and the shortest rings.
  if constexpr (K <= 2) {
    if (job.codec.window_bits >= 8 && job.search.seam) {
      const std::vector<int64_t> left = Encoder<CoarseMetrics<K>>(job).run(from_job);
      size_t next = 0;
      if (!left.empty())
        Encoder<FineMetrics<K>>(job).run([&] { return next < left.size() ? left[next++] : -1; });
      return;
    }
  }
  Encoder<FineMetrics<K>>(job).run(from_job);
}

void encode_rows(EncodeJob& job) {
  constexpr std::array kByBits = {encode_at_rate<1>, encode_at_rate<2>, encode_at_rate<3>, encode_at_rate<4>};
  kByBits[job.codec.bits - 1](job);
}
