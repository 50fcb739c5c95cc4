// The host side of every kernel: checked views of tensors, and the launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#define MORAY_REQUIRE(condition) \
  if (!(condition)) TVM_FFI_THROW(ValueError)
#define MORAY_EXPORT(function) TVM_FFI_DLL_EXPORT_TYPED_FUNC(function, moray::function)

namespace moray {

using bf16 = __nv_bfloat16;
using bf16x2 = __nv_bfloat162;
using fp8 = __nv_fp8_e4m3;
using Tensor = tvm::ffi::TensorView;
using MaybeTensor = tvm::ffi::Optional<tvm::ffi::TensorView>;

#ifdef MORAY_HOPPER
constexpr bool kHopper = true;
#else
constexpr bool kHopper = false;
#endif

// The most that a block may take on an RTX 4090 or 5090.
constexpr int kSmallestSharedBytes = 99 * 1024;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Division by a number that the host knows, as one multiplication: the GPU has no instruction to divide.
struct Divisor {
  int divisor, shift = 0;
  uint32_t multiplier;

  Divisor(int divisor = 1) : divisor(divisor) {
    while (int64_t{1} << shift < divisor) ++shift;
    multiplier = ((uint64_t{1} << (31 + shift)) + divisor - 1) / divisor;
  }
  // For 0 <= value < 2^31.
  __device__ int divide(int value) const { return __umulhi(2u * value, multiplier) >> shift; }
};

// A matrix whose rows are contiguous. The stride is 64 bits wide, so offsets are too.
template <typename T>
struct Rows {
  T* data;
  int64_t stride;
  __device__ T* operator[](int row) const { return data + row * stride; }
};

// The columns of a batch's table of prefill rows.
struct PrefillRow {
  int slot, first_token, length, position, has_state;
};

template <typename T>
bool holds(const Tensor& tensor) {
  using Plain = std::remove_const_t<T>;
  const int code = std::is_same_v<Plain, bf16>  ? kDLBfloat
                   : std::is_same_v<Plain, fp8> ? kDLFloat8_e4m3fn
                   : std::is_unsigned_v<Plain>  ? kDLUInt
                   : std::is_integral_v<Plain>  ? kDLInt
                                                : kDLFloat;
  return tensor.dtype().code == code && tensor.dtype().bits == 8 * sizeof(T);
}

template <typename T>
T* pointer(const Tensor& tensor, const char* name, int alignment = sizeof(T)) {
  MORAY_REQUIRE(tensor.device().device_type == kDLCUDA) << name << " must be on the GPU";
  MORAY_REQUIRE(holds<T>(tensor)) << name << " has the wrong element type";
  char* data = static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset();
  MORAY_REQUIRE(reinterpret_cast<uintptr_t>(data) % alignment == 0)
      << name << " must start on a multiple of " << alignment << " bytes";
  return reinterpret_cast<T*>(data);
}

// A contiguous tensor of at least `elements`.
template <typename T>
T* flat(const Tensor& tensor, const char* name, int64_t elements, int alignment = sizeof(T)) {
  MORAY_REQUIRE(tensor.IsContiguous()) << name << " must be contiguous";
  MORAY_REQUIRE(tensor.numel() >= elements) << name << " needs " << elements << " elements, not " << tensor.numel();
  return pointer<T>(tensor, name, alignment);
}

template <typename T>
T* flat(const MaybeTensor& tensor, const char* name, int64_t elements, int alignment = sizeof(T)) {
  return tensor.has_value() ? flat<T>(tensor.value(), name, elements, alignment) : nullptr;
}

template <typename T>
Rows<T> matrix(const Tensor& tensor, const char* name, int64_t rows, int64_t columns, int alignment = 16) {
  MORAY_REQUIRE(tensor.ndim() == 2 && tensor.size(0) == rows && tensor.size(1) == columns)
      << name << " must have shape [" << rows << ", " << columns << "]";
  MORAY_REQUIRE(columns == 1 || tensor.stride(1) == 1) << name << " must have contiguous rows";
  MORAY_REQUIRE(rows == 1 || tensor.stride(0) * sizeof(T) % alignment == 0)
      << name << "'s rows must lie a multiple of " << alignment << " bytes apart";
  return {pointer<T>(tensor, name, alignment), tensor.stride(0)};
}

inline const PrefillRow* prefill_rows(const Tensor& table) {
  MORAY_REQUIRE(table.ndim() == 2 && table.size(1) == 5) << "the prefill table must have shape [rows, 5]";
  return reinterpret_cast<const PrefillRow*>(flat<const int>(table, "the prefill table", 0));
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) TVM_FFI_THROW(RuntimeError) << "CUDA: " << cudaGetErrorString(status);
}

// Launches on the framework's current stream. On Hopper the kernel may start before its predecessor
// ends, so until wait_for_inputs() it reads only what no kernel here writes: weights, and the batch's tables.
template <typename Arguments>
void launch(void (*kernel)(Arguments), dim3 grid, int threads, int shared_bytes, const Arguments& arguments,
            dim3 cluster = {}) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  int device;
  check(cudaGetDevice(&device));
  if (shared_bytes > 32 * 1024) {
#ifdef MORAY_PORTABLE  // refuses what a small card would
    cudaFuncAttributes own;
    check(cudaFuncGetAttributes(&own, kernel));
    MORAY_REQUIRE(own.sharedSizeBytes + shared_bytes <= kSmallestSharedBytes)
        << "a portable kernel may take " << kSmallestSharedBytes << " bytes of shared memory, not "
        << own.sharedSizeBytes + shared_bytes;
#endif
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  const int cluster_blocks = cluster.x * cluster.y * cluster.z;
  if (cluster_blocks > 8) check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {cluster.x, cluster.y, cluster.z};
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
  config.attrs = attributes;
  config.numAttrs = kHopper ? 1 + (cluster_blocks > 1) : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

// A multiprocessor divides its memory between shared memory and L1 only when it is empty. Left to itself, the driver
// would give this kernel what it needs, and leave no room for the next to start beside it.
template <typename Arguments>
void leave_room_beside(void (*kernel)(Arguments)) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
}

// Calls `body` with `value` as a compile-time constant.
template <int... Allowed, typename Body>
void with_constant(int value, const char* name, Body body) {
  const bool found = ((value == Allowed && (body(std::integral_constant<int, Allowed>{}), true)) || ...);
  MORAY_REQUIRE(found) << "no kernel has " << name << " " << value;
}

// The same with the first that is at least `value`.
template <int... Allowed, typename Body>
void with_least(int value, const char* name, Body body) {
  const bool found = ((value <= Allowed && (body(std::integral_constant<int, Allowed>{}), true)) || ...);
  MORAY_REQUIRE(found) << "no kernel has " << name << " " << value;
}

}  // namespace moray
