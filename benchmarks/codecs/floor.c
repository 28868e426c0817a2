// The least that a lookup must do: fetch each record. They land in a few slots, which stay in the cache.
#include <stdint.h>
#include <string.h>

enum { kAhead = 32, kSlots = 16 };

// Records have 32 to 128 bytes, and `slots` has room for kSlots of them.
void copy_records(const uint8_t* table, int64_t bytes, const int64_t* ids, int64_t count, uint8_t* slots) {
  for (int64_t at = 0; at < count; ++at) {
    if (at + kAhead < count) {
      __builtin_prefetch(table + ids[at + kAhead] * bytes);
      __builtin_prefetch(table + ids[at + kAhead] * bytes + bytes - 1);
    }
    const uint8_t* record = table + ids[at] * bytes;
    uint8_t* slot = slots + at % kSlots * bytes;
    for (int64_t done = 0; done + 32 < bytes; done += 32) memcpy(slot + done, record + done, 32);
    memcpy(slot + bytes - 32, record + bytes - 32, 32);
  }
}
