// Takes the place of mpi.c in a binary built without MPI.
#include "../base/fail.h"
#include "engines.h"

void mpi_start(void) {
    fail(EXIT_USAGE,
         "%d ranks need MPI here, but this binary was built without it. Install it (sudo apt install "
         "libopenmpi-dev) and run make again. On GPUs, -pi tcp and -pi fs work without MPI. For separate "
         "runs, add -pn 1.",
         ranks.count);
}

void mpi_share(void *data, int bytes) { (void)data, (void)bytes; }

const Collectives *mpi_collectives(const Backend *ops) {
    (void)ops;
    return NULL;
}

void mpi_finish(void) {}
