// What plain C knows of a GPU and its runtime, so that choosing one and explaining it need no GPU compiler.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { VENDOR_AMD, VENDOR_NVIDIA, VENDOR_EMULATED } Vendor;

typedef struct {
    Vendor vendor;
    const char *targets; // that this binary has code for, with commas between
    const char *compiler;
    char version[64]; // for people
} GpuRuntime;

enum { MOST_GPUS = 128 };

typedef struct {
    char name[256], target[32]; // gfx1100 or sm_90
    int compute_units;          // as the runtime counts them: on RDNA, pairs of CUs
    int wave_size;
    size_t memory_bytes;
    int pci_domain, pci_bus, pci_device;
    bool integrated;
} GpuInfo;

// Rows by columns of a bf16 GEMM's tile. A family that lacks the one asked for uses its largest.
typedef enum { TILE_TUNED, TILE_128X128, TILE_256X128, TILE_256X256 } GemmTile;
extern const char *const gemm_tile_names[];
GemmTile gemm_tile_named(const char *name); // TILE_TUNED if there is none
GemmTile gemm_tile_from_environment(void);

// What gpu_open found.
typedef struct {
    const char *why_none; // if it returned NULL
    GpuRuntime runtime;
    GpuInfo info;
    size_t free_bytes; // that other programs left
    GemmTile gemm_tile;
    // For the self-test: the size of GPU that launchers split GEMMs for, and who hears of each launch.
    int *compute_units;
    void (*on_launch)(const char *kernel);
} ActiveGpu;
extern ActiveGpu active_gpu;

bool gpu_has_code(const GpuRuntime *runtime, const char *target);
bool gpu_is_described(const GpuInfo *info); // in targets.h, so that it can be built for
bool gpu_is_integrated(const GpuInfo *info);
int gpu_chiplets(const GpuInfo *info); // of the card, or of the partition of it that the runtime shows

// Text from the environment or a device, cut short and with control codes escaped: printable(x).text
typedef struct {
    char text[160];
} Printable;
Printable printable(const char *text);

#ifdef __cplusplus
}
#endif
