// gpt-oss's experts.
#include "../entry_points.cuh"

MORAY_EXPORT_PACKED_PRODUCTS(mxfp4, moray::Fp4<32>);
