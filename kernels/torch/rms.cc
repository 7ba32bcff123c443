// The op of the `rms` folder.
#include "kernels/torch/quantize_op.h"

STABLE_TORCH_LIBRARY(yue2_rms, m) { m.def("rmsquant" YUE2_RMSQUANT_SCHEMA); }

STABLE_TORCH_LIBRARY_IMPL(yue2_rms, CompositeExplicitAutograd, m) {
  m.impl("rmsquant", TORCH_BOX(&yue2::rmsquant_op));
}
