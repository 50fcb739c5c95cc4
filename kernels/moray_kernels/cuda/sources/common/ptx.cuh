// One small wrapper for each PTX instruction that the kernels use, wgmma apart.
#pragma once

#include "binding.cuh"

#define MORAY_INLINE __device__ __forceinline__

namespace moray {

// Blocks until the previous kernel has ended and its writes can be seen.
MORAY_INLINE void wait_for_inputs() {
#ifdef MORAY_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks start, and run as far as their wait_for_inputs().
MORAY_INLINE void admit_next_kernel() {
#ifdef MORAY_HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Short kernels admit the next one before they wait, so that a product behind them can already fetch
// weights. Long ones admit it later, which stops waiting blocks from piling up.
MORAY_INLINE void begin_short_kernel() {
  admit_next_kernel();
  wait_for_inputs();
}

MORAY_INLINE void begin_long_kernel() {
  wait_for_inputs();
  admit_next_kernel();
}

MORAY_INLINE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// For data that is read once: it leaves L1 to the data that is read again.
MORAY_INLINE uint4 load_streaming(const void* source) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

// Copies 16 bytes to shared memory without passing through registers; writes zeros if not `valid`.
MORAY_INLINE void copy_async(uint32_t target, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}

// The same, skipped unless `wanted`, and without a branch.
MORAY_INLINE void copy_async_if(bool wanted, uint32_t target, const void* source, bool valid = true) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(target),
               "l"(source), "r"(valid ? 16 : 0), "r"(int(wanted))
               : "memory");
}

template <int Words>
MORAY_INLINE void load_shared(uint32_t (&r)[Words], uint32_t address) {
  if constexpr (Words == 1) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(r[0]) : "r"(address) : "memory");
  } else if constexpr (Words == 2) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(r[0]), "=r"(r[1]) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  }
}

// True in one lane of a whole warp.
MORAY_INLINE bool elect_one() {
#ifdef MORAY_HOPPER
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
#else
  return threadIdx.x % 32 == 0;
#endif
}

MORAY_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int StillInFlight>
MORAY_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(StillInFlight) : "memory");
}

// Four 8x8 matrices of 16-bit values. Lanes 8i to 8i+7 give the addresses of matrix i's rows, and lane
// 4g+t receives word t of row g of each: the layout of a tensor core's operands.
MORAY_INLINE void load_matrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

MORAY_INLINE void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

// d (16x8) += a (16x16) * b (16x8). Lane 4g+t holds, with k = 2t and 2t+1 in one register:
//   a: [g][k], [g+8][k], [g][k+8], [g+8][k+8]     b: [k][g], [k+8][g]
//   d: [g][2t], [g][2t+1], [g+8][2t], [g+8][2t+1]
template <typename Operand = bf16>
MORAY_INLINE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MORAY_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Operand, bf16>) {
    MORAY_MMA("bf16");
  } else {
    MORAY_MMA("f16");
  }
#undef MORAY_MMA
}

// 2^x in one instruction; results too small to be normal become zero.
MORAY_INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Like __syncthreads(), for warps that come to it from different places in the code.
MORAY_INLINE void meet_block(int threads) { asm volatile("barrier.sync 2, %0;" ::"r"(threads) : "memory"); }

// A block-wide barrier at which some warps only announce themselves, and carry on.
MORAY_INLINE void signal_block(int threads) { asm volatile("barrier.arrive 1, %0;" ::"r"(threads) : "memory"); }
MORAY_INLINE void wait_for_signal(int threads) { asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory"); }

// An mbarrier in shared memory. Its phase flips each time all expected arrivals and bytes have come.
struct Barrier {
  uint32_t address;

  MORAY_INLINE void expect_arrivals(int count) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
  }

  MORAY_INLINE void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }

  // Arrives once this thread's copy_async calls have landed.
  MORAY_INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  MORAY_INLINE void wait(int phase) const {
#ifdef MORAY_HOPPER
#define MORAY_POLL "try_wait"  // sleeps in hardware, where test_wait spins
#else
#define MORAY_POLL "test_wait"
#endif
    uint32_t done;
    do {
      asm volatile("{ .reg .pred p; mbarrier." MORAY_POLL ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(address), "r"(phase)
                   : "memory");
    } while (!done);
#undef MORAY_POLL
  }

#ifdef MORAY_HOPPER
  // One thread has the copy engine move a whole run of bytes; the phase cannot end before they land.
  MORAY_INLINE void copy_in_bulk(uint32_t target, const void* source, int bytes) const {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
        "l"(source), "r"(bytes), "r"(address)
        : "memory");
  }
#endif
};

// Orders ordinary shared-memory accesses before those of the copy engine.
MORAY_INLINE void fence_for_async_units() {
#ifdef MORAY_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace moray
