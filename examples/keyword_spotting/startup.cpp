// Start-up code: turns the FPU on, initializes memory and calls firmware_main. The C library's
// input and output go to the debugger (semihosting).
#include <cstdint>
#include <cstdlib>
#include <cstring>

extern "C" {

// board.ld defines these symbols.
extern char stack_top[], data_start[], data_end[], data_in_flash[], __bss_start__[], __bss_end__[];

void initialise_monitor_handles();
void __libc_init_array();
int firmware_main();

void on_reset() {
  auto &coprocessor_access = *reinterpret_cast<volatile uint32_t *>(0xe000ed88);
  coprocessor_access = 0xf << 20;  // The FPU is off at reset, and the bundle uses it.
  __asm__ volatile("dsb; isb" ::: "memory");

  std::memcpy(data_start, data_in_flash, data_end - data_start);
  std::memset(__bss_start__, 0, __bss_end__ - __bss_start__);
  initialise_monitor_handles();
  __libc_init_array();
  std::exit(firmware_main());
}

}  // extern "C"

namespace {

struct Vectors {
  char *stack;
  void (*reset)(), (*non_maskable)(), (*hard_fault)();
};

[[gnu::used, gnu::section(".vectors")]] const Vectors vectors{stack_top, on_reset, std::abort,
                                                              std::abort};

}  // namespace
