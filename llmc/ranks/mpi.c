#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "engines.h"
#include "watchdog.h"

// MPI counts in an int, and a GPU's values have to pass through the host.
enum { PIECE_BYTES = 16 << 20 };

static const Backend *device;
static char *staging;
static bool started;

static void check(int status, const char *call) {
    if (status == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING];
    MPI_Error_string(status, text, &(int){0});
    fail(EXIT_BAD_INPUT, "%s: %s. Another rank has probably ended, and its message says why.", call, text);
}

void mpi_start(void) {
    if (!getenv("OMPI_COMM_WORLD_SIZE") && !getenv("PMI_SIZE") && !getenv("PMIX_RANK"))
        fail(EXIT_USAGE,
             "%d ranks need MPI here. Start the ranks with mpirun -n %d, or srun --mpi=pmix. On GPUs, -pi "
             "tcp and -pi fs work without MPI. For separate runs, add -pn 1.",
             ranks.count, ranks.count);
    watchdog_expect("the other ranks to start MPI");
    check(MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0}), "MPI_Init_thread");
    started = true;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int count, rank;
    MPI_Comm_size(MPI_COMM_WORLD, &count);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (count != ranks.count || rank != ranks.rank)
        fail(EXIT_USAGE,
             "MPI has this as rank %d of %d, not %d of %d. Use the mpirun of the MPI that this was built "
             "with, and leave out -pn and -pr.",
             rank, count, ranks.rank, ranks.count);
}

void mpi_share(void *data, int bytes) {
    check(MPI_Bcast(data, bytes, MPI_BYTE, 0, MPI_COMM_WORLD), "MPI_Bcast");
}

void mpi_finish(void) {
    if (started) MPI_Finalize();
}

static void sum_piece(void *values, int bytes, int root) {
    int count = bytes / (int)sizeof(float);
    if (root == EVERY_RANK)
        check(MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD),
              "MPI_Allreduce");
    else
        check(MPI_Reduce(root == ranks.rank ? MPI_IN_PLACE : values, root == ranks.rank ? values : NULL,
                         count, MPI_FLOAT, MPI_SUM, root, MPI_COMM_WORLD),
              "MPI_Reduce");
}

static void broadcast_piece(void *values, int bytes, int root) {
    check(MPI_Bcast(values, bytes, MPI_BYTE, root, MPI_COMM_WORLD), "MPI_Bcast");
}

static void in_pieces(void (*collective)(void *, int, int), char *values, size_t total, int root) {
    for (size_t done = 0; done < total; done += PIECE_BYTES) {
        size_t bytes = total - done < PIECE_BYTES ? total - done : PIECE_BYTES;
        if (device->is_gpu) device->download(staging, values + done, bytes);
        watchdog_expect("the other ranks");
        collective(device->is_gpu ? staging : values + done, (int)bytes, root);
        watchdog_relax();
        if (device->is_gpu) device->upload(values + done, staging, bytes);
    }
}

static void sum(float *values, size_t count, int root) {
    in_pieces(sum_piece, (char *)values, count * sizeof *values, root);
}
static void broadcast(void *values, size_t bytes, int root) {
    in_pieces(broadcast_piece, values, bytes, root);
}

static void gather(void *all, const void *own, size_t total, bool is_pinned) {
    size_t most = PIECE_BYTES / (size_t)ranks.count;
    for (size_t done = 0; done < total; done += most) {
        size_t bytes = total - done < most ? total - done : most;
        if (is_pinned)
            memcpy(staging + (size_t)ranks.rank * bytes, (const char *)own + done, bytes);
        else
            device->download(staging + (size_t)ranks.rank * bytes, (const char *)own + done, bytes);
        watchdog_expect("the other ranks");
        check(MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, staging, (int)bytes, MPI_BYTE, MPI_COMM_WORLD),
              "MPI_Allgather");
        watchdog_relax();
        for (size_t rank = 0; rank < (size_t)ranks.count; rank++)
            device->upload((char *)all + rank * total + done, staging + rank * bytes, bytes);
    }
}

static void reduce_on_host(double *values, int count, Reduction how) {
    MPI_Op op = how == REDUCE_MAX ? MPI_MAX : MPI_SUM;
    check(MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, op, MPI_COMM_WORLD), "MPI_Allreduce");
}

// Each collective is finished on return. On the CPU no core is free to overlap it with.
static void nothing(void) {}

static void close_collectives(void) { free(staging); }

const Collectives *mpi_collectives(const Backend *ops) {
    static const Collectives table = {nothing,        nothing,          sum, broadcast, gather, nothing,
                                      reduce_on_host, close_collectives};
    device = ops;
    staging = host_allocate(PIECE_BYTES, 1);
    return &table;
}
