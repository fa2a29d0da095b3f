// Detects at run time which instruction set extensions the CPU and its operating system support. A
// bundle's `Model::supported()` uses this. Features have the names that GCC and Clang give them.
#ifndef GLOWBRIDGE_CPU_HPP
#define GLOWBRIDGE_CPU_HPP

#include <stdint.h>

#if defined(__aarch64__) && defined(__linux__) && __STDC_HOSTED__
#define GLOWBRIDGE_HAS_HWCAP
#include <sys/auxv.h>
#endif

namespace glowbridge {

#if defined(__x86_64__) && defined(__GNUC__)

namespace x86 {

enum Register { eax, ebx, ecx, edx };

// The bits of XCR0 that are set if the operating system saves the AVX or AVX-512 registers.
constexpr uint32_t kYmmState = 0x06;
constexpr uint32_t kZmmState = 0xe6;

// Where CPUID reports a feature, and the XCR0 bits (`state`) that it also needs.
struct Feature {
  const char *name;
  uint32_t leaf;
  Register word;
  int bit;
  uint32_t state;
  uint32_t subleaf;
};

constexpr Feature kFeatures[] = {
    {"sse3", 1, ecx, 0, 0, 0},
    {"ssse3", 1, ecx, 9, 0, 0},
    {"sse4.1", 1, ecx, 19, 0, 0},
    {"sse4.2", 1, ecx, 20, 0, 0},
    {"movbe", 1, ecx, 22, 0, 0},
    {"popcnt", 1, ecx, 23, 0, 0},
    {"lzcnt", 0x80000001, ecx, 5, 0, 0},
    {"bmi", 7, ebx, 3, 0, 0},
    {"bmi2", 7, ebx, 8, 0, 0},
    {"fma", 1, ecx, 12, kYmmState, 0},
    {"avx", 1, ecx, 28, kYmmState, 0},
    {"f16c", 1, ecx, 29, kYmmState, 0},
    {"avx2", 7, ebx, 5, kYmmState, 0},
    {"avxvnni", 7, eax, 4, kYmmState, 1},
    {"avx512f", 7, ebx, 16, kZmmState, 0},
    {"avx512dq", 7, ebx, 17, kZmmState, 0},
    {"avx512cd", 7, ebx, 28, kZmmState, 0},
    {"avx512bw", 7, ebx, 30, kZmmState, 0},
    {"avx512vl", 7, ebx, 31, kZmmState, 0},
    {"avx512vnni", 7, ecx, 11, kZmmState, 0},
};

inline uint32_t cpuid(uint32_t leaf, Register word, uint32_t subleaf = 0) {
  uint32_t words[4];
  __asm__ volatile("cpuid"
                   : "=a"(words[eax]), "=b"(words[ebx]), "=c"(words[ecx]), "=d"(words[edx])
                   : "a"(leaf), "c"(subleaf));
  return words[word];
}

// Returns XCR0, or 0 if it can't be read.
inline uint32_t saved_state() {
  constexpr int kOsxsaveBit = 27;  // Without this bit, xgetbv is an illegal instruction.
  if (!(cpuid(1, ecx) >> kOsxsaveBit & 1)) return 0;
  uint32_t low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

inline bool has(const Feature &feature) {
  const uint32_t last_leaf = cpuid(feature.leaf & 0x80000000, eax);
  if (feature.leaf > last_leaf) return false;
  // Only leaf 7 has subleaves here. Its subleaf 0 gives the number of the last one in eax.
  if (feature.subleaf > cpuid(feature.leaf, eax)) return false;
  return (cpuid(feature.leaf, feature.word, feature.subleaf) >> feature.bit & 1) &&
         (saved_state() & feature.state) == feature.state;
}

}  // namespace x86

// Calls `visit(name)` for each feature that is available.
template <class Visit>
void for_each_cpu_feature(Visit visit) {
  for (const x86::Feature &feature : x86::kFeatures) {
    if (x86::has(feature)) visit(feature.name);
  }
}

#elif defined(GLOWBRIDGE_HAS_HWCAP)

// Linux sets a bit of AT_HWCAP only if every core has the feature. This one is `asimddp` in
// /proc/cpuinfo, and older C libraries have no name for it.
constexpr bool has_dot_product(unsigned long hwcap) { return (hwcap >> 20 & 1) != 0; }

template <class Visit>
void for_each_cpu_feature(Visit visit) {
  if (has_dot_product(getauxval(AT_HWCAP))) visit("dotprod");
}

#else

template <class Visit>
void for_each_cpu_feature(Visit) {}

#endif

// Returns whether all the features in `names` are available. The list ends with a null pointer.
inline bool cpu_has(const char *const *names) {
  int missing = 0;
  while (names[missing]) ++missing;
  for_each_cpu_feature([&](const char *present) {
    for (const char *const *name = names; *name; ++name) {
      int at = 0;
      while (present[at] && present[at] == (*name)[at]) ++at;
      if (present[at] == (*name)[at]) --missing;
    }
  });
  return missing == 0;
}

}  // namespace glowbridge

#endif  // GLOWBRIDGE_CPU_HPP
