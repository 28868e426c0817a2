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

template <int K>
class Encoder {
 public:
  explicit Encoder(const EncodeJob& job)
      : job_(job), codec_(job.codec), width_(codec_.width), padded_(codec_.chunks() * kChunk),
        viterbi_(codec_, job.search), scratch_(padded_), rounded_(width_), targets_(width_),
        symbols_(size_t(padded_) * kLanes), ring_(codec_.ring_bytes()), points_(padded_) {
    for (Row& row : rows_) row.values.resize(padded_), row.code.resize(padded_);
  }

  void encode_batch(int64_t first, int count) {
    for (int lane = 0; lane < count; ++lane) {
      centre(first + lane, rows_[lane]);
      aim(lane, rows_[lane].values.data(), rows_[lane].energy);
    }
    for (int level = 0; level < codec_.levels; ++level) {
      viterbi_.run(targets_.data(), symbols_.data());
      for (int lane = 0; lane < count; ++lane) finish_level(first + lane, lane, level);
    }
  }

 private:
  struct Row {
    std::vector<double> values;  // less the mean, if centred
    std::vector<double> code;    // what the gain multiplies: whole numbers
    bool centred;
    double energy;  // of the values
  };

  double energy(const double* values) const { return dot(values, values, padded_); }
  double* squares(int64_t index) const { return job_.squares + index * (1 + codec_.levels); }

  // A row is centred only if that shortens it. Zero and tiny rows would otherwise drown in the mean.
  void centre(int64_t index, Row& row) {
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
    const double wanted_rms = double(job_.search.input_rms) * Viterbi<K>::kResolution;
    const double scale = energy > 0 ? wanted_rms / std::sqrt(energy / width) : 0;
    int16_t* rounded = rounded_.data();
    for (int t = 0; t < width; ++t)
      rounded[t] = std::clamp(int32_t(values[t] * scale), -INT16_MAX, INT16_MAX);
    Slot* targets = targets_.data();
    for (int t = 0; t < width; ++t) targets[t].lanes[lane] = rounded[t];
  }

  // The gain and the error come from what a decoder will produce, not from what the search believes.
  void finish_level(int64_t index, int lane, int level) {
    Row& row = rows_[lane];
    uint8_t* record = job_.records + (index * codec_.levels + level) * codec_.record_bytes();
    write_code(lane, record);
    codec_.unroll(record, ring_.data());
    Expander(codec_).points(ring_.data(), points_.data());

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
    if (level + 1 < codec_.levels) aim(lane, scratch_.data(), residual(row, fitted));
  }

  // Leaves values - gain * code in scratch_, and returns its energy.
  double residual(const Row& row, double gain) {
    for (int t = 0; t < width_; ++t) scratch_[t] = row.values[t] - gain * row.code[t];
    return energy(scratch_.data());
  }

  void write_code(int lane, uint8_t* record) const {
    const uint8_t* symbols = symbols_.data() + lane;
    for (int at = 0, bytes = codec_.code_bytes(); at < bytes; at += K, symbols += 8 * kLanes) {
      uint32_t eight = 0;  // symbols past the row's end stay zero
      for (int t = 0; t < 8; ++t) eight |= uint32_t(symbols[t * kLanes]) << K * t;
      for (int byte = 0; byte < K && at + byte < bytes; ++byte) record[at + byte] = eight >> 8 * byte;
    }
  }

  const EncodeJob& job_;
  const Codec& codec_;
  const int width_, padded_;
  Viterbi<K> viterbi_;
  Row rows_[kLanes];
  std::vector<double> scratch_;
  std::vector<int16_t> rounded_;
  std::vector<Slot> targets_;
  std::vector<uint8_t> symbols_, ring_;
  std::vector<int8_t> points_;
};

template <int K>
void encode_batches(EncodeJob& job) {
  Encoder<K> encoder(job);
  for (int64_t first; (first = job.next.fetch_add(kLanes)) < job.count;)
    encoder.encode_batch(first, int(std::min<int64_t>(kLanes, job.count - first)));
}

void encode_rows(EncodeJob& job) {
  constexpr std::array kByBits = {encode_batches<1>, encode_batches<2>, encode_batches<3>, encode_batches<4>};
  kByBits[job.codec.bits - 1](job);
}
