// GGUF's Q4_1 and Q4_K.
#include "../entry_points.cuh"

MORAY_EXPORT_PACKED_PRODUCTS(int4_offset, moray::Scaled<moray::Int4Codes, 32, true>);
