// The module gramlet._kernels._native. Every long call releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <unistd.h>

#include "table.h"

namespace nb = nanobind;
using namespace gramlet;

namespace {

template <class T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

using Parts = std::vector<Matrix<const uint8_t>>;
using TierArrays = std::tuple<Parts, int64_t, bool>;  // parts, their first row, and whether they are mapped

// Once Python is shutting down, it ends any thread that asks for the GIL by unwinding its stack, which aborts
// the process at the first noexcept frame. Such a thread waits here for the exit, as from Python 3.14 on.
[[gnu::noinline]] void take_gil(PyThreadState* thread) {
  struct Brake {
    bool unwinding = true;
    ~Brake() {
      while (unwinding) pause();
    }
  } brake;
  PyEval_RestoreThread(thread);
  brake.unwinding = false;
}

struct WithoutGil {
  PyThreadState* const thread = PyEval_SaveThread();
  ~WithoutGil() { take_gil(thread); }
};

// Arrays come as addresses: converting two torch tensors costs more than decoding a token's rows.
Integers integers(uintptr_t address, bool wide) { return {reinterpret_cast<const void*>(address), wide}; }

// A table, and the arrays that its records live in.
class OwningTable {
 public:
  OwningTable(const std::string& isa, const Codec& codec, const Means& means, std::vector<TierArrays> arrays,
              int64_t begin, int64_t end, bool shard)
      : arrays_(std::move(arrays)), table_(backend_named(isa), codec, means, tiers(), {begin, end, shard}) {}

  bool lookup(int64_t count, uintptr_t ids, bool wide_ids, uintptr_t levels, bool wide_levels, int level,
              bool refining, int output, uintptr_t out, int threads) const {
    require(0 <= output && output <= int(Output::kBfloat16), "unknown output type");
    const Request request{count, integers(ids, wide_ids), integers(levels, wide_levels), level, refining};
    return table_.lookup(request, Output(output), reinterpret_cast<void*>(out), threads);
  }

  void prefetch(int64_t count, uintptr_t ids, bool wide_ids, uintptr_t levels, bool wide_levels,
                int level) const {
    table_.prefetch({count, integers(ids, wide_ids), integers(levels, wide_levels), level, false});
  }

  std::array<int64_t, 3> counts(bool reset) const {
    const Counts counts = table_.counts(reset);
    return {counts.lookups, counts.deeper_reads, counts.deeper_levels};
  }

 private:
  std::vector<Tier> tiers() const {
    std::vector<Tier> tiers;
    for (const auto& [arrays, first_row, mapped] : arrays_) {
      std::vector<std::span<const uint8_t>> parts;
      for (const auto& array : arrays) parts.emplace_back(array.data(), array.size());
      tiers.emplace_back(parts, arrays.at(0).shape(1), first_row, mapped);
    }
    return tiers;
  }

  const std::vector<TierArrays> arrays_;
  const Table table_;
};

void make_means(Means* self, std::vector<int64_t> starts, Matrix<const float> values) {
  new (self) Means{std::move(starts), {values.data(), values.data() + values.size()}};
}

void encode_matrix(const std::string& isa, const Codec& codec, const Search& search, const Means& means,
                   Matrix<const float> rows, int64_t first_row, Matrix<uint8_t> records,
                   Matrix<double> squares, int threads) {
  const size_t count = rows.shape(0);
  require(rows.shape(1) == size_t(codec.width), "rows have the wrong width");
  require(records.size() == count * codec.levels * codec.record_bytes(), "records have the wrong shape");
  require(squares.size() == count * (1 + codec.levels), "squares have the wrong shape");
  EncodeJob job{codec, search, means, rows.data(), first_row, int64_t(count), records.data(), squares.data()};
  WithoutGil unlocked;
  encode(backend_named(isa), job, threads);
}

}  // namespace

NB_MODULE(_native, module) {
  using unlocked = nb::call_guard<WithoutGil>;
  nb::set_leak_warnings(false);  // a table that is still held at exit is no leak
  nb::exception<ReadFault>(module, "ReadFault");
  nb::class_<Codec>(module, "Codec")
      .def(nb::init<int, int, int, uint16_t, uint16_t, Codec::Alphabet, const std::vector<int>&>());
  nb::class_<Search>(module, "Search").def(nb::init<float, int, bool>());
  nb::class_<Means>(module, "Means").def("__init__", make_means);
  nb::class_<OwningTable>(module, "Table")
      .def(nb::init<const std::string&, const Codec&, const Means&, std::vector<TierArrays>, int64_t, int64_t,
                    bool>())
      .def("lookup", &OwningTable::lookup, unlocked())
      .def("prefetch", &OwningTable::prefetch, unlocked())
      .def("counts", &OwningTable::counts);
  module.def("encode", encode_matrix);
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Backend* backend : supported_backends()) names.push_back(backend->name);
    return names;
  });
}
