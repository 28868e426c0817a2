// Reading memory that is mapped from a file.
#pragma once

#include <csetjmp>
#include <cstddef>
#include <cstdint>

#include "file.h"

namespace gramlet {

struct ReadFault : FileError {
  ReadFault() : FileError("a file of the pack could not be read: its disk failed") {}
};

// Asks the kernel to start reading these bytes, without waiting for them.
void announce(const uint8_t* bytes, size_t length);

// Makes reads under survive_read_faults() recoverable. Any other SIGBUS goes where it went before.
void install_fault_handler();

sigjmp_buf*& fault_landing();  // this thread's

// A file that shrinks or a disk that fails raises SIGBUS; this turns it into an exception.
// `read` is abandoned half-way, so it must own nothing.
template <class Read>
void survive_read_faults(const Read& read) {
  struct Scope {
    sigjmp_buf landing;
    Scope() { fault_landing() = &landing; }
    ~Scope() { fault_landing() = nullptr; }
  } scope;
  if (sigsetjmp(scope.landing, 0)) throw ReadFault();
  read();
}

}  // namespace gramlet
