// The platform part of server.hpp for a 64-bit RISC-V Linux process under QEMU's user mode.
// It has no C library, so it makes its system calls directly.
#include "server.hpp"

extern "C" Word glowbridge_syscall(Word, Word, Word, Word, Word, Word, Word number);

__asm__(R"(
  .text
  glowbridge_syscall:
    mv a7, a6
    ecall
    ret
  glowbridge_call:
    addi sp, sp, -16
    sd ra, 0(sp)
    sd s0, 8(sp)
    mv s0, sp
    ld sp, 8(a3)
    ld a3, 0(a3)
    jalr a3
    mv sp, s0
    ld ra, 0(sp)
    ld s0, 8(sp)
    addi sp, sp, 16
    ret
)");

namespace {

enum : Word { kRead = 63, kWrite = 64, kExit = 93, kAltStack = 132, kSigaction = 134, kMap = 222 };

Word system_call(Word number, Word a, Word b = 0, Word c = 0, Word d = 0, Word e = 0) {
  return glowbridge_syscall(a, b, c, d, e, 0, number);
}

struct SignalInfo {
  int number, error, code;
  Word address;
};

void on_fault(int, const SignalInfo *info, void *) {
  answer(kBadAccess, info->address);
  system_call(kExit, 0);
}

// The handler runs on its own stack, since the fault may be an overflow of the bundle's stack.
void catch_faults() {
  constexpr Word kSegmentationFault = 11, kWithInfo = 4, kOnStack = 0x08000000, kMaskBytes = 8;
  alignas(16) static char memory[64 << 10];
  const Word stack[] = {address(memory), 0, sizeof memory};
  const Word action[] = {reinterpret_cast<Word>(on_fault), kWithInfo | kOnStack, 0, 0};
  system_call(kAltStack, address(stack));
  system_call(kSigaction, kSegmentationFault, address(action), 0, kMaskBytes);
}

}  // namespace

bool glowbridge_receive(void *bytes, Word size) {
  return system_call(kRead, 0, address(bytes), size) == size;
}

void glowbridge_send(const void *bytes, Word size) { system_call(kWrite, 1, address(bytes), size); }

// Makes part of the shared file accessible to the bundle, and returns its address.
extern "C" Word glowbridge_map(Word offset, Word size, Word writable) {
  constexpr Word kReadable = 1, kWritable = 2, kShared = 1, kProtect = 226;
  static Word base = 0;
  if (!base) base = system_call(kMap, 0, SHARED_SIZE, 0, kShared, SHARED_FILE);
  system_call(kProtect, base + offset, size, kReadable | (writable ? kWritable : 0));
  return base + offset;
}

extern "C" void glowbridge_start() {
  catch_faults();
  serve();
  system_call(kExit, 0);
}
