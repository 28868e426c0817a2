#include "mapped.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>

namespace gramlet {
namespace {

struct sigaction earlier_handler;

void on_bus_error(int signal, siginfo_t*, void*) {
  if (sigjmp_buf* landing = fault_landing()) siglongjmp(*landing, 1);
  sigaction(signal, &earlier_handler, nullptr);
  raise(signal);
}

}  // namespace

sigjmp_buf*& fault_landing() {
  thread_local sigjmp_buf* landing = nullptr;
  return landing;
}

void install_fault_handler() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction handler = {};
    handler.sa_sigaction = on_bus_error;
    handler.sa_flags = SA_SIGINFO | SA_NODEFER;  // the jump out restores no signal mask
    sigaction(SIGBUS, &handler, &earlier_handler);
  });
}

void announce(const uint8_t* bytes, size_t length) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t skipped = reinterpret_cast<uintptr_t>(bytes) % page;
  // Only a hint: if it is refused, the page is read when it is touched.
  madvise(const_cast<uint8_t*>(bytes) - skipped, length + skipped, MADV_WILLNEED);
}

}  // namespace gramlet
