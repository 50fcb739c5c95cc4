// GGUF's Q4_0.
#include "../entry_points.cuh"

MORAY_EXPORT_PACKED_PRODUCTS(int4, moray::Scaled<moray::Int4Codes, 32, false>);
