// Takes the GPU back end's place in a binary built without one: train_gpt2, or a train_gpt2amd for which
// there was NO_HIP_COMPILER.
#include "../machine/gpu_failure.h"
#include "../machine/machine.h"
#include "../ops.h"

const Backend *gpu_open(int index, Precision precision) {
    (void)index, (void)precision;
    const Machine *m = machine();
    bool amd = m->kfd_count || m->withheld_count || m->amd_on_bus;
    bool nvidia = m->nvidia_driver || m->nvidia_on_bus;
#ifdef NO_HIP_COMPILER
    if (amd)
        gpu_unusable("This machine has an AMD GPU, but this binary was built without a HIP compiler. Install "
                     "ROCm 6 or 7, or for a card up to RDNA 2 or MI250 \"sudo apt install clang-19 lld-19 "
                     "libamdhip64-dev\", and run: make train_gpt2amd");
    if (m->wsl)
        gpu_unusable(
            "This is WSL2, which may have a GPU behind /dev/dxg, but this binary was built without a HIP "
            "compiler. For an AMD card, install AMD's Windows driver for WSL2 and the WSL build of ROCm, "
            "and run: make train_gpt2amd. For NVIDIA, run: make train_gpt2cu");
    if (nvidia)
        gpu_unusable("This machine's GPU is NVIDIA's, and this binary is for AMD. Run: make train_gpt2cu");
#endif
    if (amd || nvidia || m->wsl)
        active_gpu.why_none = "This binary has no GPU code (make train_gpt2amd, or train_gpt2cu for NVIDIA)";
    return NULL;
}
