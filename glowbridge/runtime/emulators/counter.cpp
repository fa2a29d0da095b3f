// Unicorn's hook for each basic block that it enters. In Python it would take hours.
#include <stdint.h>

// For each halfword of the program, the times that a block started there, and its length.
struct Counts {
  uint64_t first_address;
  struct {
    uint64_t entries, size;
  } blocks[];
};

extern "C" void count_block(void *, uint64_t address, uint32_t size, Counts *counts) {
  if (address < counts->first_address) return;  // the address at which emulation ends
  auto &block = counts->blocks[(address - counts->first_address) / 2];
  ++block.entries;
  block.size = size;
}
