// Unquantised weights.
#include "../entry_points.cuh"

MORAY_EXPORT_PRODUCTS(bf16, moray::Bf16);
