// ModelOpt's NVFP4.
#include "../entry_points.cuh"

MORAY_EXPORT_PACKED_PRODUCTS(nvfp4, moray::Fp4<16>);
