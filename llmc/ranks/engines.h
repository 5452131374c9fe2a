// The two libraries that carry collectives.
#pragma once

#include "ranks.h"
#include "rccl_api.h"

// MPI is linked if the Makefile finds it. It works on any back end, through host memory.
void mpi_start(void);
void mpi_share(void *data, int bytes); // rank 0's
const Collectives *mpi_collectives(const Backend *ops);
void mpi_finish(void); // if it was started

// RCCL, or NCCL on NVIDIA, is loaded when needed. The id that rank 0 gets must reach all the others.
void rccl_prepare_runtime(void); // before the GPU's runtime starts, which is when it reads its variables
RcclId rccl_load(void);
const Collectives *rccl_collectives(const Backend *ops, RcclId id);
