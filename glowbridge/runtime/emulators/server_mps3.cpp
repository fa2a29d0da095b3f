// The platform part of server.hpp as firmware for the Cortex-M55 of QEMU's MPS3 AN547 board, whose
// DDR is the shared file. It does its I/O through semihosting, and guards the regions with the MPU.
#include "server.hpp"

extern "C" Word glowbridge_semihost(Word operation, const Word *arguments);
extern "C" Word glowbridge_switch(Word, Word, Word, const Word *function_and_stack);

__asm__(R"(
  .text
  .thumb_func
  glowbridge_semihost:
    bkpt 0xab
    bx lr
  .thumb_func
  glowbridge_switch:
    push {r4, lr}
    mov r4, sp
    ldrd r3, r12, [r3]
    mov sp, r12
    blx r3
    mov sp, r4
    pop {r4, pc}
)");

namespace {

enum Operation : Word { kOpen = 1, kWrite = 5, kRead = 6, kExit = 0x18 };
enum Register : Word {
  kClockControl = 0x58100000,
  kClockCount = 0x58100008,
  kVectorTable = 0xe000ed08,
  kFaultStatus = 0xe000ed28,
  kFaultAddress = 0xe000ed34,
  kCoprocessorAccess = 0xe000ed88,
  kMpuControl = 0xe000ed94,
  kMpuNumber = 0xe000ed98,
  kMpuBase = 0xe000ed9c,
  kMpuLimit = 0xe000eda0,
  kMpuAttributes = 0xe000edc0,
};

constexpr Word kGranule = 32;  // The MPU's granularity, in bytes.

volatile Word &at(Register place) { return *reinterpret_cast<volatile Word *>(place); }

Word input, output, regions;
uint64_t last_call_ticks;

volatile uint64_t &clock() { return *reinterpret_cast<volatile uint64_t *>(kClockCount); }

template <Word kSize>
Word open(const char (&path)[kSize], Word mode) {
  const Word arguments[] = {address(path), mode, kSize - 1};
  return glowbridge_semihost(kOpen, arguments);
}

void allow(Word start, Word size, bool writable) {
  constexpr Word kReadOnly = 4, kEnabled = 1;
  at(kMpuNumber) = regions++;
  at(kMpuBase) = start | (writable ? 0 : kReadOnly);
  at(kMpuLimit) = (start + size - kGranule) | kEnabled;
}

void on_fault() {
  constexpr Word kAddressIsValid = 0x80;
  answer(at(kFaultStatus) & kAddressIsValid ? kBadAccess : kTrapped, at(kFaultAddress));
  glowbridge_semihost(kExit, nullptr);
}

// With no other handler enabled, every fault becomes a hard fault, the fourth entry.
alignas(1024) void (*const kVectors[])() = {nullptr, nullptr, nullptr, on_fault};

}  // namespace

bool glowbridge_receive(void *bytes, Word size) {
  const Word arguments[] = {input, address(bytes), size};
  return glowbridge_semihost(kRead, arguments) == 0;  // It returns the number of unread bytes.
}

void glowbridge_send(const void *bytes, Word size) {
  const Word arguments[] = {output, address(bytes), size};
  glowbridge_semihost(kWrite, arguments);
}

extern "C" Word glowbridge_call(Word a, Word b, Word c, const Word *function_and_stack) {
  clock() = 0;
  at(kClockControl) = 1;
  const Word result = glowbridge_switch(a, b, c, function_and_stack);
  at(kClockControl) = 0;
  last_call_ticks = clock();
  return result;
}

extern "C" Word glowbridge_ticks(Word shift) { return last_call_ticks >> shift; }

extern "C" void glowbridge_return() {}

extern "C" Word glowbridge_map(Word offset, Word size, Word writable) {
  allow(DDR + offset, size, writable);
  return DDR + offset;
}

extern "C" void glowbridge_start() {
  constexpr Word kFloatsAndVectors = 0xf << 20, kNormalMemory = 0x44, kReadMode = 1, kAppend = 9;
  at(kCoprocessorAccess) = kFloatsAndVectors;
  at(kVectorTable) = address(kVectors);
  at(kMpuAttributes) = kNormalMemory;
  allow(DDR, PROGRAM_SIZE, true);
  allow(kClockControl, kGranule, true);
  at(kMpuControl) = 1;
  __asm__ volatile("dsb; isb" ::: "memory");
  input = open("/dev/stdin", kReadMode);
  output = open("/dev/stdout", kAppend);
  serve();
  glowbridge_semihost(kExit, nullptr);
}
