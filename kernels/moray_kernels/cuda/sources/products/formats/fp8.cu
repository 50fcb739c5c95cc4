// E4M3, with scales for the tensor, its rows or its blocks.
#include "../entry_points.cuh"

MORAY_EXPORT_PACKED_PRODUCTS(fp8, moray::Scaled<moray::Fp8Codes, 32, false>);
