// The plug-in's view of ggml: an accelerator that answers one operation, GET_ROWS on an I8 tensor.
// Nothing in this header changes with ggml's version. All that does is in abi.cpp.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace gramlet::ggml {

// An I8 tensor in the place of a table. ggml's own backends abort on its rows, so it cannot run without us.
struct StandIn {
  char* bytes;  // [rows, width]
  int64_t rows, width;
  std::string_view buffer;  // ggml's name for the memory that it lies in
};

// One for each llama_context. It is used by one thread at a time, and never outlives its model.
class Context {
 public:
  virtual ~Context() = default;
  // out: [ids, width]. False fails the whole graph.
  virtual bool gather(const StandIn& table, std::span<const int32_t> ids, float* out) = 0;
};

struct Device {
  void (*planning)(
      const StandIn& table);  // whenever a graph that reads `table` is planned, so before it runs
  std::unique_ptr<Context> (*new_context)();
};

// The registry for ggml_backend_init to return to the libggml that holds the address `caller`.
// Throws if that ggml is not understood. Call it once.
void* make_registry(const void* caller, Device device);

}  // namespace gramlet::ggml
