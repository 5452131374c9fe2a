// What mpirun or srun has told this process.
#pragma once

#include "ranks.h"

// With no launcher it is rank 0 of 1, and its place on the machine is UNSET.
Ranks launcher_ranks(void);
