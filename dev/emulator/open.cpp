// The GPU back end is compiled once for each family, under that family's name. This opens the chosen one.
#include <dlfcn.h>

#include <string>

#include "../../llmc/ops.h"
#include "emulator.h"

const Backend *gpu_open(int index, Precision precision) {
    std::string symbol = std::string("gpu_open_") + emulator::family().name;
    auto open = reinterpret_cast<decltype(&gpu_open)>(dlsym(RTLD_DEFAULT, symbol.c_str()));
    if (!open) emulator::fault("%s was left out of this build by EMU_FAMILIES", emulator::family().name);
    static Backend backend;
    backend = *open(index, precision);
    backend.guard = emulator::guard;
    return &backend;
}
