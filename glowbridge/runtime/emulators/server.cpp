// The program that QEMU's user mode runs. It makes the calls that arrive on standard input, and
// answers each on standard output: a result, or the address of a fault, after which it ends.
#include <stdint.h>

using Word = uintptr_t;

extern "C" Word glowbridge_syscall(Word, Word, Word, Word, Word, Word, Word number);
extern "C" Word glowbridge_call(Word, Word, Word, const Word *function_and_stack);

namespace {

#if defined(__arm__)
enum : Word { kExit = 1, kRead = 3, kWrite = 4, kSigaction = 174, kSigaltstack = 186, kMap = 192 };
__asm__(R"(
  .text
  .thumb_func
  glowbridge_syscall:
    push {r4, r5, r7, lr}
    ldrd r4, r5, [sp, #16]
    ldr r7, [sp, #24]
    svc 0
    pop {r4, r5, r7, pc}
  .thumb_func
  glowbridge_call:
    push {r4, lr}
    mov r4, sp
    ldrd r3, r12, [r3]
    mov sp, r12
    blx r3
    mov sp, r4
    pop {r4, pc}
)");
#else
enum : Word { kExit = 93, kRead = 63, kWrite = 64, kSigaction = 134, kSigaltstack = 132, kMap = 222 };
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
#endif

Word address(const void *pointer) { return reinterpret_cast<Word>(pointer); }

Word system_call(Word number, Word a, Word b = 0, Word c = 0, Word d = 0, Word e = 0) {
  return glowbridge_syscall(a, b, c, d, e, 0, number);
}

void answer(bool faulted, Word value) {
  const uint64_t words[] = {faulted, value};
  system_call(kWrite, 1, address(words), sizeof words);
}

struct SignalInfo {
  int number, error, code;
  Word address;
};

void on_fault(int, const SignalInfo *info, void *) {
  answer(true, info->address);
  system_call(kExit, 0);
}

// On a stack of its own, since the fault may be an overflow of the bundle's.
void catch_faults() {
  constexpr Word kSegmentationFault = 11, kWithInfo = 4, kOnStack = 0x08000000, kMaskBytes = 8;
  alignas(16) static char memory[64 << 10];
  const Word stack[] = {address(memory), 0, sizeof memory};
  const Word action[] = {reinterpret_cast<Word>(on_fault), kWithInfo | kOnStack, 0, 0, 0};
  system_call(kSigaltstack, address(stack));
  system_call(kSigaction, kSegmentationFault, address(action), 0, kMaskBytes);
}

}  // namespace

// Maps a file after one gap and before another, and returns its address.
extern "C" Word glowbridge_map(Word file, Word size, Word rights) {
  constexpr Word kShared = 1, kPrivate = 2, kFixed = 0x10, kAnonymous = 0x20;
  const Word space = system_call(kMap, 0, size + 2 * GAP, 0, kPrivate | kAnonymous, ~Word{0});
  if (space % 4096) return space;  // an error code
  return system_call(kMap, space + GAP, size, rights, kShared | kFixed, file);
}

extern "C" void glowbridge_serve() {
  catch_faults();
  uint64_t request[5];  // three arguments, a function, and the top of a stack or 0 for this one
  while (system_call(kRead, 0, address(request), sizeof request) == sizeof request) {
    const auto word = [&](int index) { return static_cast<Word>(request[index]); };
    const Word callee[] = {word(3), word(4)};
    const auto function = reinterpret_cast<Word (*)(Word, Word, Word)>(word(3));
    answer(false, word(4) ? glowbridge_call(word(0), word(1), word(2), callee)
                          : function(word(0), word(1), word(2)));
  }
  system_call(kExit, 0);
}
