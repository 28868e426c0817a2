#include "mapped.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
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
  constexpr uintptr_t kMostAtOnce = 128 << 10;  // Linux may ignore what is past its read-ahead
  const uintptr_t begin = reinterpret_cast<uintptr_t>(bytes), end = begin + length;
  // Only a hint: if it is refused, the page is read when it is touched.
  for (uintptr_t at = begin - begin % page; at < end; at += kMostAtOnce)
    madvise(reinterpret_cast<void*>(at), std::min(kMostAtOnce, end - at), MADV_WILLNEED);
}

}  // namespace gramlet
