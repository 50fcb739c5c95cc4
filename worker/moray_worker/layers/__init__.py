"""The blocks that all families share. They compute only through `moray_kernels.Operations`."""
