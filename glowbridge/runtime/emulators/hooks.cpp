// Hooks that Unicorn calls for each basic block or instruction: one counts instructions for
// counting.py, and one checks alignment for alignment.py. In Python they would take hours.
#include <stdint.h>

// For each halfword of the program, how often a block started there, and its size in bytes.
struct Counts {
  uint64_t first_address;
  struct {
    uint64_t entries, size;
  } blocks[];
};

extern "C" void count_block(void *, uint64_t address, uint32_t size, Counts *counts) {
  auto &block = counts->blocks[(address - counts->first_address) / 2];
  ++block.entries;
  block.size = size;
}

// For each halfword of the program, the alignment that an instruction starting there requires.
struct Alignments {
  int (*read_register)(void *cpu, int id, void *value);
  int (*stop)(void *cpu);
  uint64_t first_address;
  uint64_t faulty_instruction;  // Its address, or zero until one is found.
  struct {
    uint8_t base_register;  // Unicorn's id of the register.
    uint8_t low_bits;       // These bits must be zero in the register.
  } rules[];
};

extern "C" void check_alignment(void *cpu, uint64_t address, uint32_t, Alignments *alignments) {
  const auto rule = alignments->rules[(address - alignments->first_address) / 2];
  if (!rule.low_bits) return;
  uint32_t base;
  alignments->read_register(cpu, rule.base_register, &base);
  if (!(base & rule.low_bits) || alignments->faulty_instruction) return;
  alignments->faulty_instruction = address;
  alignments->stop(cpu);
}
