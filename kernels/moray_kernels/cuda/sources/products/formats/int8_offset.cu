// GGUF's Q5_K.
#include "../entry_points.cuh"

MORAY_EXPORT_PACKED_PRODUCTS(int8_offset, moray::Scaled<moray::Int8Codes, 32, true>);
