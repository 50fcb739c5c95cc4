// One small wrapper for each PTX instruction that the kernels use, wgmma apart.
#pragma once

#include "binding.cuh"

#define MORAY_INLINE __device__ __forceinline__

#ifdef MORAY_HOPPER
#define MORAY_ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define MORAY_ON_HOPPER(...)
#endif

namespace moray {

// Blocks until the previous kernel has ended and its writes can be seen.
MORAY_INLINE void wait_for_inputs() { MORAY_ON_HOPPER("griddepcontrol.wait;" :: : "memory"); }

// Lets the next kernel's blocks start, and run as far as their wait_for_inputs().
MORAY_INLINE void admit_next_kernel() { MORAY_ON_HOPPER("griddepcontrol.launch_dependents;"); }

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

// How L2 treats a bulk copy. Data that is read once goes first, and so leaves in L2 what small kernels will wait for.
// copy_async takes no policy: CUDA 13.0 can compile that to an illegal instruction.
struct CachePolicy {
  uint64_t bits;

  MORAY_INLINE CachePolicy(bool read_once) {
    uint64_t first, usual;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
    bits = read_once ? first : usual;
  }
};

// For data that is read once: it leaves L1 to the data that is read again.
MORAY_INLINE uint4 load_streaming(const void* source) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

// Safe before wait_for_inputs(), since L2 stays coherent.
MORAY_INLINE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// The same for a whole run, by Hopper's copy engine. It must start and end on multiples of 16 bytes.
template <typename T>
MORAY_INLINE void prefetch_to_l2(const T* first, int elements) {
  MORAY_ON_HOPPER("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(elements * int(sizeof(T))));
}

MORAY_INLINE uint32_t load_half_word(const void* source) {
  uint32_t word;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(source));
  return word;
}

// Leaves `v` as it is unless `wanted`.
MORAY_INLINE void load_if(bool wanted, uint4& v, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(source), "r"(int(wanted)));
}

// True for the last of `expected` callers, who then sees all that the others had written. The count ends at zero.
MORAY_INLINE bool count_arrival(unsigned* count, unsigned expected) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(count), "r"(expected - 1)
               : "memory");
  return before == expected - 1;
}

// Later reads see all that the writer of this value had written before it.
MORAY_INLINE int load_acquiring(const int* source) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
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

MORAY_INLINE void store_shared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// Of one 8x8 matrix in that layout.
MORAY_INLINE uint32_t transposed(uint32_t matrix) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

#ifdef MORAY_HOPPER
MORAY_INLINE void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

MORAY_INLINE void store_matrices_transposed(uint32_t address, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}
#endif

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

// Like __syncthreads(), for only so many of the block's threads.
MORAY_INLINE void meet_block(int threads) { asm volatile("barrier.sync 2, %0;" ::"r"(threads) : "memory"); }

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

  // The phase cannot end before so many more bytes have landed, whether they came before or after.
  MORAY_INLINE void expect_bytes(int bytes) const {
    MORAY_ON_HOPPER("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  MORAY_INLINE void arrive_expecting(int bytes) const {
    MORAY_ON_HOPPER("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
};

// One thread has Hopper's copy engine move a whole run of bytes, which `landed` must be told to expect.
MORAY_INLINE void fetch_run(uint32_t target, const void* source, int bytes, Barrier landed, CachePolicy policy) {
  MORAY_ON_HOPPER(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(landed.address), "l"(policy.bits) : "memory");
}

// Orders ordinary shared-memory accesses before those of the copy engine.
MORAY_INLINE void fence_for_async_units() { MORAY_ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory"); }

}  // namespace moray
