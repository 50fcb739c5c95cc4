"""One file for each kind of layer. They compute only through `moray_kernels.Operations`."""
