#include "launcher.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../base/fail.h"
#include "../base/parse.h"
#include "../formats/state_file.h"

static int variable(const char *name, int least, int otherwise) {
    const char *value = getenv(name);
    return value ? parse_integer(name, value, least, MOST_RANKS) : otherwise;
}

// Only under srun --pty does a task lead a session, and only a shell that is typed at gives each command a
// process group. SLURM_PTY_PORT would not tell, since the ranks of an srun in that shell inherit it.
static bool is_typed_at(pid_t task) { return getsid(task) == task && getpgrp() != task; }

// sbatch hands on all the variables of the shell that it was run in. Slurm runs its own copy of the script.
static bool is_batch_script(pid_t task) {
    char *path = format_text("/proc/%d/cmdline", (int)task), words[PATH_MAX];
    FILE *file = fopen(path, "r");
    free(path);
    if (!file) return false;
    size_t length = fread(words, 1, sizeof words, file);
    fclose(file);
    return memmem(words, length, "/slurm_script", sizeof "/slurm_script") != NULL;
}

// Such a shell has the variables of a step of many tasks, but its commands run once.
static bool is_in_slurm_shell(void) {
    const char *text = getenv("SLURM_TASK_PID");
    pid_t task = text ? (pid_t)strtol(text, NULL, 10) : 0;
    return task > 0 && (is_typed_at(task) || is_batch_script(task));
}

static Ranks from_variables(const char *rank, const char *count, const char *local_rank, int local_count) {
    return (Ranks){variable(rank, 0, 0), variable(count, 1, 1), variable(local_rank, 0, UNSET), local_count};
}

// An mpirun comes first, as it may be run inside Slurm. SLURM_NTASKS is of the allocation, and never counts.
Ranks launcher_ranks(void) {
    if (getenv("OMPI_COMM_WORLD_SIZE"))
        return from_variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                              variable("OMPI_COMM_WORLD_LOCAL_SIZE", 1, 1));
    if (getenv("MPI_LOCALRANKID")) // MPICH's and Intel's
        return from_variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", variable("MPI_LOCALNRANKS", 1, 1));
    if (!is_in_slurm_shell()) {
        if (getenv("PMI_SIZE")) return from_variables("PMI_RANK", "PMI_SIZE", "SLURM_LOCALID", 1);
        if (getenv("SLURM_STEP_NUM_TASKS"))
            return from_variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", 1);
    }
    return (Ranks){0, 1, UNSET, UNSET};
}
