// The module gramlet._kernels._native. Every long call releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "mapped.h"
#include "table.h"

namespace nb = nanobind;
using namespace gramlet;

namespace {

template <class T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// A table, and the arrays that its records live in.
struct OwningTable {
  std::vector<Matrix<const uint8_t>> arrays;
  Table table;
};

void make_means(Means* self, std::vector<int64_t> starts, Matrix<const float> values) {
  new (self) Means{std::move(starts), {values.data(), values.data() + values.size()}};
}

void make_table(OwningTable* self, const std::string& isa, const Codec& codec, const Means& means,
                std::vector<Matrix<const uint8_t>> arrays, Placement placement) {
  std::vector<std::span<const uint8_t>> parts;
  for (const auto& array : arrays) parts.emplace_back(array.data(), array.size());
  new (self) OwningTable{std::move(arrays), {backend_named(isa), codec, means, parts, placement}};
}

void encode_matrix(const std::string& isa, const Codec& codec, const Search& search, const Means& means,
                   Matrix<const float> rows, int64_t first_row, Matrix<uint8_t> records,
                   Matrix<double> squares, int threads) {
  require(rows.shape(1) == size_t(codec.width), "rows have the wrong width");
  require(records.size() == rows.shape(0) * codec.record_bytes(), "records have the wrong shape");
  require(squares.size() == rows.shape(0) * 2, "squares have the wrong shape");
  EncodeJob job{codec,          search,        means, rows.data(), first_row, int64_t(rows.shape(0)),
                records.data(), squares.data()};
  nb::gil_scoped_release unlocked;
  encode(backend_named(isa), job, threads);
}

Ids ids_at(uintptr_t address, int64_t count, bool wide) {
  return {reinterpret_cast<const void*>(address), count, wide};
}

}  // namespace

NB_MODULE(_native, module) {
  using unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::exception<ReadFault>(module, "ReadFault");
  nb::class_<Codec>(module, "Codec").def(nb::init<int, int, int, uint16_t, uint16_t, Codec::Alphabet>());
  nb::class_<Search>(module, "Search").def(nb::init<float, int>());
  nb::class_<Placement>(module, "Placement").def(nb::init<int64_t, int64_t, int64_t, bool, bool>());
  nb::class_<Means>(module, "Means").def("__init__", make_means);

  // Ids and rows come as addresses: converting two torch tensors costs more than decoding a token's rows.
  nb::class_<OwningTable>(module, "Table")
      .def("__init__", make_table)
      .def(
          "lookup",
          [](const OwningTable& self, uintptr_t ids, int64_t count, bool wide, int output, uintptr_t out,
             int threads) {
            require(0 <= output && output <= int(Output::kBfloat16), "unknown output type");
            self.table.lookup(ids_at(ids, count, wide), Output(output), reinterpret_cast<void*>(out),
                              threads);
          },
          unlocked())
      .def(
          "prefetch",
          [](const OwningTable& self, uintptr_t ids, int64_t count, bool wide) {
            self.table.prefetch(ids_at(ids, count, wide));
          },
          unlocked());

  module.def("encode", encode_matrix);
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Backend* backend : supported_backends()) names.push_back(backend->name);
    return names;
  });
}
