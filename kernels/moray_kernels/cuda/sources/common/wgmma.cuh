// Hopper's warpgroup product: four warps multiply a 64x16 operand in registers by one in shared memory.
// Each warp's operand and sums are laid out as for mma(). On older cards the fences and waits do nothing.
#pragma once

#include "ptx.cuh"

namespace moray {

// Describes rows of 128 bytes with the 128-byte swizzle, in groups of eight rows that lie 1024 bytes apart.
// The address is in units of 16 bytes. A block's rank in its cluster falls in a field that these rows ignore.
MORAY_INLINE uint64_t swizzled_rows_descriptor(uint32_t address) {
  return address | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

// Comes before a run of products, and after any other write to their registers.
MORAY_INLINE void wgmma_begin() { MORAY_ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory"); }
MORAY_INLINE void wgmma_commit() { MORAY_ON_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory"); }

template <int StillInFlight = 0>
MORAY_INLINE void wgmma_wait() {
  MORAY_ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(StillInFlight) : "memory");
}

// Moves registers between the warpgroups of a block.
template <int Registers>
MORAY_INLINE void keep_only_registers() {
  MORAY_ON_HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
MORAY_INLINE void claim_registers() {
  MORAY_ON_HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// wgmma is asynchronous, which the compiler does not know: this stops it moving a register's use past here.
MORAY_INLINE void pin(float& value) { MORAY_ON_HOPPER("" : "+f"(value)::"memory"); }
MORAY_INLINE void pin(uint32_t& value) { MORAY_ON_HOPPER("" : "+r"(value)::"memory"); }

template <typename T, int Count>
MORAY_INLINE void pin(T (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin(values[i]);
}

// The number of columns is part of the instruction's name, and every register is an operand of its own.
#define MORAY_NAMES_8 "%0, %1, %2, %3"
#define MORAY_NAMES_16 MORAY_NAMES_8 ", %4, %5, %6, %7"
#define MORAY_NAMES_24 MORAY_NAMES_16 ", %8, %9, %10, %11"
#define MORAY_NAMES_32 MORAY_NAMES_24 ", %12, %13, %14, %15"
#define MORAY_NAMES_40 MORAY_NAMES_32 ", %16, %17, %18, %19"
#define MORAY_NAMES_48 MORAY_NAMES_40 ", %20, %21, %22, %23"
#define MORAY_NAMES_64 MORAY_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MORAY_NAMES_80 MORAY_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MORAY_NAMES_96 MORAY_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MORAY_NAMES_112 MORAY_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MORAY_NAMES_128 MORAY_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MORAY_NAMES_144 MORAY_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define MORAY_NAMES_160 MORAY_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define MORAY_OCTET(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define MORAY_SUMS_8 MORAY_OCTET(0)
#define MORAY_SUMS_16 MORAY_SUMS_8, MORAY_OCTET(1)
#define MORAY_SUMS_24 MORAY_SUMS_16, MORAY_OCTET(2)
#define MORAY_SUMS_32 MORAY_SUMS_24, MORAY_OCTET(3)
#define MORAY_SUMS_40 MORAY_SUMS_32, MORAY_OCTET(4)
#define MORAY_SUMS_48 MORAY_SUMS_40, MORAY_OCTET(5)
#define MORAY_SUMS_64 MORAY_SUMS_48, MORAY_OCTET(6), MORAY_OCTET(7)
#define MORAY_SUMS_80 MORAY_SUMS_64, MORAY_OCTET(8), MORAY_OCTET(9)
#define MORAY_SUMS_96 MORAY_SUMS_80, MORAY_OCTET(10), MORAY_OCTET(11)
#define MORAY_SUMS_112 MORAY_SUMS_96, MORAY_OCTET(12), MORAY_OCTET(13)
#define MORAY_SUMS_128 MORAY_SUMS_112, MORAY_OCTET(14), MORAY_OCTET(15)
#define MORAY_SUMS_144 MORAY_SUMS_128, MORAY_OCTET(16), MORAY_OCTET(17)
#define MORAY_SUMS_160 MORAY_SUMS_144, MORAY_OCTET(18), MORAY_OCTET(19)
#define MORAY_WGMMA(columns, operands)                                                                       \
  if constexpr (Columns == columns) {                                                                        \
    MORAY_ON_HOPPER("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" MORAY_NAMES_##columns \
                    "}, " operands : MORAY_SUMS_##columns : "r"(a[0]),                                       \
                    "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(Adds)), "n"(int(Transposed))); \
  } else

// d = a * b, plus d if `Adds`. In shared memory a row is one of b's columns, or with `Transposed` one of its rows.
template <int Columns, bool Transposed = false, bool Adds = true>
MORAY_INLINE void wgmma(float (*d)[4], const uint32_t (&a)[4], uint64_t descriptor) {
  // clang-format off
  MORAY_WGMMA(8, "{%4, %5, %6, %7}, %8, %9, 1, 1, %10;")
  MORAY_WGMMA(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14;")
  MORAY_WGMMA(24, "{%12, %13, %14, %15}, %16, %17, 1, 1, %18;")
  MORAY_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;")
  MORAY_WGMMA(40, "{%20, %21, %22, %23}, %24, %25, 1, 1, %26;")
  MORAY_WGMMA(48, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30;")
  MORAY_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;")
  MORAY_WGMMA(80, "{%40, %41, %42, %43}, %44, %45, 1, 1, %46;")
  MORAY_WGMMA(96, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54;")
  MORAY_WGMMA(112, "{%56, %57, %58, %59}, %60, %61, 1, 1, %62;")
  MORAY_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;")
  MORAY_WGMMA(144, "{%72, %73, %74, %75}, %76, %77, 1, 1, %78;")
  MORAY_WGMMA(160, "{%80, %81, %82, %83}, %84, %85, 1, 1, %86;")
  static_assert(Columns < 0, "no wrapper for this many columns");
  // clang-format on
}

}  // namespace moray
