// GGUF's Q6_K, and Q8_0 with each scale twice.
#include "../entry_points.cuh"

MORAY_EXPORT_PACKED_PRODUCTS(int8, moray::Scaled<moray::Int8Codes, 16, false>);
