/* Builds every kernel for the including file's instruction set, as the table KERNELS. */
#include "attention.h"
#include "linear.h"
#include "penalties.h"
#include "rowwise.h"
#include "sampling.h"

const struct kernels KERNELS = {
    linear, add_rms_norm, silu_mul, rope_store, attention, truncate_logits, sample, rank, penalize,
};
